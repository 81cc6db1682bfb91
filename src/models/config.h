// Checked access to a model's config.json and similar files.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace boost::json {
class object;
class value;
}  // namespace boost::json

namespace sluice::models {

// A JSON object whose readers check each value. They treat null as absent, and throw std::runtime_error
// naming the file, the key and its value. A reader without a fallback requires the key.
class Config {
 public:
  static constexpr int kMaxSize = 1 << 27;

  // `source` names the text in messages. Python's Infinity reads as 1e30, and its NaN as null.
  Config(std::string_view json, std::string source);

  const std::string& source() const { return source_; }
  bool has(std::string_view key) const { return find(key) != nullptr; }
  bool has_list(std::string_view key) const;
  bool has_number(std::string_view key) const;
  bool has_text(std::string_view key) const;
  std::vector<std::string> keys() const;

  int integer(std::string_view key, int low, int high) const;
  int size(std::string_view key) const { return integer(key, 1, kMaxSize); }
  int size(std::string_view key, int fallback) const { return has(key) ? size(key) : fallback; }
  int count(std::string_view key) const { return has(key) ? integer(key, 0, kMaxSize) : 0; }
  double number(std::string_view key) const;
  double positive(std::string_view key) const;
  double positive(std::string_view key, double fallback) const { return has(key) ? positive(key) : fallback; }
  double positive_or_zero(std::string_view key) const;  // 0 when absent
  bool flag(std::string_view key, bool fallback = false) const;
  std::string word(std::string_view key, std::string_view fallback = "") const;  // in lower case
  // Absent lists and objects read as empty.
  std::vector<std::string> words(std::string_view key) const;
  std::string text(std::string_view key) const;                // as it is written; empty when absent
  std::vector<std::string> texts(std::string_view key) const;  // likewise
  std::vector<double> numbers(std::string_view key) const;
  Config child(std::string_view key) const;
  std::vector<Config> children(std::string_view key) const;  // of a list of objects

  // "SOURCE: KEY is VALUE, but must be `needed`; `remedy`"
  [[noreturn]] void refuse(std::string_view key, std::string_view needed,
                           std::string_view remedy = "correct it, or use another model") const;

  void set_number(std::string_view key, double value);
  void set_numbers(std::string_view key, const std::vector<double>& values);
  void set_flag(std::string_view key, bool value);
  void set_word(std::string_view key, std::string_view value);
  void set_words(std::string_view key, const std::vector<std::string>& values);
  void set_child(std::string_view key, const Config& value);
  // Does nothing when `from` lacks `from_key`.
  void copy(std::string_view key, const Config& from, std::string_view from_key);
  // Takes the other's values, merging objects key by key.
  void override_with(const Config& other);
  // Takes the other's values for keys that are not here, even as null.
  void default_to(const Config& other);

 private:
  const boost::json::value* find(std::string_view key) const;
  boost::json::object& edit();

  std::shared_ptr<boost::json::object> object_;  // copied before a change while shared
  std::string source_;
  std::string path_;  // of this object inside the source, such as "text_config."
};

}  // namespace sluice::models
