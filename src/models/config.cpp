#include "models/config.h"

#include <algorithm>
#include <boost/json.hpp>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <utility>

namespace sluice::models {
namespace {

namespace json = boost::json;

// Values in this range are normal, finite f32 numbers.
constexpr double kSmallest = 1e-30;
constexpr double kLargest = 1e30;

double number_or_nan(const json::value* value) {
  // How transformers saves an infinity.
  const json::value* special =
      value != nullptr && value->is_object() ? value->get_object().if_contains("__float__") : nullptr;
  if (special != nullptr && *special == "Infinity") return kLargest;
  if (special != nullptr && *special == "-Infinity") return -kLargest;
  return value != nullptr && value->is_number() ? value->to_number<double>() : NAN;
}

// Python's json module writes these two words, which JSON does not have.
std::string without_python_floats(std::string_view text) {
  std::string result;
  for (bool is_quoted = false; !text.empty();) {
    const bool is_infinity = !is_quoted && text.starts_with("Infinity");
    if (is_infinity || (!is_quoted && text.starts_with("NaN"))) {
      result += is_infinity ? "1e30" : "null";
      text.remove_prefix(is_infinity ? 8 : 3);
      continue;
    }
    if (text.front() == '"') is_quoted = !is_quoted;
    const std::string_view taken = text.substr(0, is_quoted && text.front() == '\\' ? 2 : 1);
    result += taken;
    text.remove_prefix(taken.size());
  }
  return result;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

std::string shown(const json::value& value) {
  if (value.is_double()) {
    char text[32];
    std::snprintf(text, sizeof text, "%.10g", value.get_double());
    return text;
  }
  constexpr size_t kMost = 60;
  if (value.is_array() && value.get_array().size() > 2)
    return "a list of " + std::to_string(value.get_array().size());
  const std::string text = json::serialize(value);
  return text.size() > kMost ? text.substr(0, kMost) + "..." : text;
}

void merge(json::object& into, const json::object& from) {
  for (const json::key_value_pair& entry : from) {
    json::value& target = into[entry.key()];
    if (target.is_object() && entry.value().is_object()) {
      merge(target.get_object(), entry.value().get_object());
    } else {
      target = entry.value();
    }
  }
}

}  // namespace

Config::Config(std::string_view given, std::string source) : source_(std::move(source)) {
  const std::string text = without_python_floats(given);
  json::stream_parser parser({}, {.max_depth = 32, .allow_comments = true, .allow_trailing_commas = true});
  json::error_code error;
  const size_t read = parser.write(text.data(), text.size(), error);
  if (!error) parser.finish(error);
  if (error) {
    const auto line = 1 + std::ranges::count(text.substr(0, read), '\n');
    throw std::runtime_error(source_ + " is not valid JSON (" + error.message() + " on line " +
                             std::to_string(line) + "); correct it");
  }
  json::value value = parser.release();
  if (!value.is_object()) throw std::runtime_error(source_ + " must be a JSON object; correct it");
  object_ = std::make_shared<json::object>(std::move(value.get_object()));
}

const json::value* Config::find(std::string_view key) const {
  const json::value* value = object_->if_contains(key);
  return value != nullptr && !value->is_null() ? value : nullptr;
}

bool Config::has_list(std::string_view key) const { return has(key) && find(key)->is_array(); }

bool Config::has_number(std::string_view key) const { return has(key) && find(key)->is_number(); }

bool Config::has_text(std::string_view key) const { return has(key) && find(key)->is_string(); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const json::key_value_pair& entry : *object_) keys.emplace_back(entry.key());
  return keys;
}

void Config::refuse(std::string_view key, std::string_view needed, std::string_view remedy) const {
  const json::value* value = find(key);
  std::string name = path_ + std::string(key);  // the key may come from the file
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' '; }, ' ');
  throw std::runtime_error(source_ + ": " + name + " is " + (value ? shown(*value) : "missing") +
                           ", but must be " + std::string(needed) + "; " + std::string(remedy));
}

int Config::integer(std::string_view key, int low, int high) const {
  const double value = number_or_nan(find(key));
  if (value >= low && value <= high && value == std::floor(value)) return static_cast<int>(value);
  refuse(key, "a whole number from " + std::to_string(low) + " to " + std::to_string(high));
}

double Config::number(std::string_view key) const {
  const double value = number_or_nan(find(key));
  if (!std::isfinite(value)) refuse(key, "a number");
  return value;
}

double Config::positive(std::string_view key) const {
  const double value = number_or_nan(find(key));
  if (value >= kSmallest && value <= kLargest) return value;
  refuse(key, "a number from 1e-30 to 1e30");
}

double Config::positive_or_zero(std::string_view key) const {
  return number_or_nan(find(key)) == 0 ? 0 : positive(key, 0);
}

bool Config::flag(std::string_view key, bool fallback) const {
  const json::value* value = find(key);
  if (value == nullptr) return fallback;
  if (value->is_bool()) return value->get_bool();
  const double number = number_or_nan(value);
  if (number == 0 || number == 1) return number == 1;
  refuse(key, "true or false");
}

std::string Config::text(std::string_view key) const {
  const json::value* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_string()) refuse(key, "text");
  return std::string(value->get_string());
}

std::string Config::word(std::string_view key, std::string_view fallback) const {
  return has(key) ? lower_case(text(key)) : std::string(fallback);
}

std::vector<Config> Config::children(std::string_view key) const {
  std::vector<Config> children;
  if (!has(key)) return children;
  if (!has_list(key)) refuse(key, "a list of objects");
  for (const json::value& item : find(key)->get_array()) {
    if (!item.is_object()) refuse(key, "a list of objects");
    Config& child = children.emplace_back(*this);
    child.object_ = std::make_shared<json::object>(item.get_object());
    child.path_ += std::string(key) + "[" + std::to_string(children.size() - 1) + "].";
  }
  return children;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> texts;
  if (!has(key)) return texts;
  if (!has_list(key)) refuse(key, "a list of texts");
  for (const json::value& value : find(key)->get_array()) {
    if (!value.is_string()) refuse(key, "a list of texts");
    texts.emplace_back(value.get_string());
  }
  return texts;
}

std::vector<std::string> Config::words(std::string_view key) const {
  std::vector<std::string> words = texts(key);
  for (std::string& word : words) word = lower_case(word);
  return words;
}

std::vector<double> Config::numbers(std::string_view key) const {
  std::vector<double> numbers;
  if (!has(key)) return numbers;
  if (!has_list(key)) refuse(key, "a list of numbers");
  for (const json::value& value : find(key)->get_array()) {
    numbers.push_back(number_or_nan(&value));
    if (std::isnan(numbers.back())) refuse(key, "a list of numbers");
    // Some configs write 1e308 for Infinity, and it reads as that does.
    numbers.back() = std::clamp(numbers.back(), -kLargest, kLargest);
  }
  return numbers;
}

Config Config::child(std::string_view key) const {
  const json::value* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "an object");
  Config child = *this;
  child.object_ = std::make_shared<json::object>(value ? value->get_object() : json::object());
  child.path_ += std::string(key) + ".";
  return child;
}

json::object& Config::edit() {
  if (object_.use_count() > 1) object_ = std::make_shared<json::object>(*object_);
  return *object_;
}

void Config::set_number(std::string_view key, double value) { edit()[key] = value; }

void Config::set_numbers(std::string_view key, const std::vector<double>& values) {
  edit()[key] = json::array(values.begin(), values.end());
}

void Config::set_flag(std::string_view key, bool value) { edit()[key] = value; }

void Config::set_word(std::string_view key, std::string_view value) { edit()[key] = value; }

void Config::set_words(std::string_view key, const std::vector<std::string>& values) {
  json::array& list = edit()[key].emplace_array();
  for (const std::string& value : values) list.emplace_back(value);
}

void Config::set_child(std::string_view key, const Config& value) { edit()[key] = *value.object_; }

void Config::copy(std::string_view key, const Config& from, std::string_view from_key) {
  if (!from.has(from_key)) return;
  json::value value = *from.find(from_key);  // `from` may be this object, which is about to grow
  edit()[key] = std::move(value);
}

void Config::override_with(const Config& other) { merge(edit(), *other.object_); }

void Config::default_to(const Config& other) {
  for (const json::key_value_pair& entry : *other.object_) edit().emplace(entry.key(), entry.value());
}

}  // namespace sluice::models
