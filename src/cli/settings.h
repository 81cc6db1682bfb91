// The values of a command's flags.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/json.h"
#include "cli/flag.h"

namespace sluice::cli {

namespace json = api::json;

// Methods that take input throw UsageError. A later value replaces an earlier one.
class Settings {
 public:
  explicit Settings(const Command& command) : command_(command) {}

  void read_arguments(std::span<const std::string> arguments);
  // `spelling` may have underscores, capitals, a --no- or a dotted key.
  void set(std::string_view spelling, std::span<const std::string> values);
  void set(std::string_view spelling, const std::string& value) { set(spelling, std::span(&value, 1)); }
  // Takes every value that `other` was given.
  void overlay(const Settings& other);
  // The flag that `set` would set. Throws, with a suggestion, if there is none.
  const Flag& flag(std::string_view spelling) const { return *resolve(spelling).flag; }

  // These take a flag's main spelling. An unset flag with no default reads as empty, zero or false.
  bool given(std::string_view name) const { return given_.contains(name); }
  json::value value(std::string_view name) const;
  bool on(std::string_view name) const { return value(name) == true; }
  std::string text(std::string_view name) const;  // JSON values are written out
  int64_t size(std::string_view name) const;
  int integer(std::string_view name) const { return static_cast<int>(size(name)); }
  double number(std::string_view name) const;
  std::vector<std::string> list(std::string_view name) const;

  const std::vector<std::string>& rest() const { return rest_; }

  // A line for each reason why given flags have no effect. Throws if one is refused.
  std::vector<std::string> notes() const;
  // Flags that work, under vLLM's names with underscores, and with secrets hidden.
  json::object to_json(bool given_only) const;

 private:
  struct Spelling {
    const Flag* flag = nullptr;
    bool negated = false;
    std::string keys;  // dotted
  };
  Spelling resolve(std::string_view spelling) const;

  const Command& command_;
  std::map<std::string_view, json::value> given_;
  std::vector<std::string> rest_;
};

}  // namespace sluice::cli
