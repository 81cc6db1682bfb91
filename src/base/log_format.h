// The log's lines as JSON, and lines with named values.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>

namespace sluice::log {

// From here on, each line is a JSON object with `time`, `level` and `message`.
void use_json();
bool uses_json();

struct Field {
  std::string_view name;
  std::variant<int64_t, std::string> value;
  bool in_message = false;  // so only a JSON line repeats it
};

// The fields are members of a JSON line, and follow a plain one's message as name=value.
void info(std::string_view message, std::span<const Field> fields);

}  // namespace sluice::log
