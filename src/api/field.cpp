#include "api/field.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "api/ignored_fields.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

std::string shown(const json::value& value) {
  if (value.is_string()) return excerpt(value.get_string());
  if (value.is_array()) return fmt::format("an array of {} items", value.get_array().size());
  return value.is_object() ? "an object" : to_json(value);
}

template <typename Number>
bool parse_whole(std::string_view text, json::value& parsed) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) return false;
  parsed = number;
  return true;
}

double double_or_nan(const json::value& number) {
  return number.is_null() ? NAN : number.to_number<double>();
}

}  // namespace

const json::value& Field::value() const {
  static const json::value kNull;
  return value_ != nullptr ? *value_ : kNull;
}

Field Field::operator[](std::string_view key) const {
  if (*this && !is_object()) refuse("an object");
  std::string path = path_.empty() ? std::string() : path_ + '.';
  path += key;
  const json::value* member = *this ? value_->get_object().if_contains(key) : nullptr;
  if (reads_ != nullptr && *this) {
    reads_->opened.insert(value_);
    if (member != nullptr) reads_->members.insert(member);
  }
  return {member, std::move(path), reads_};
}

void Field::mark_read() const {
  if (reads_ != nullptr) reads_->whole.insert(value_);
}

void Field::mark_left_out() const {
  if (reads_ == nullptr) return;
  mark_read();
  reads_->left_out.insert(
      fmt::format("{} of the type {}", path_.substr(0, path_.find('[')), excerpt((*this)["type"].text())));
}

const Field& Field::required() const {
  if (!*this) throw RequestError(path_, path_ + " is required");
  return *this;
}

const json::array& Field::array(size_t limit) const {
  static const json::array kEmpty;
  if (!*this) return kEmpty;
  if (!is_array()) refuse("an array");
  if (value_->get_array().size() > limit) refuse(fmt::format("within the limit of {} items", limit));
  return value_->get_array();
}

std::vector<Field> Field::items(size_t limit) const {
  const json::array& values = array(limit);
  std::vector<Field> fields;
  fields.reserve(values.size());
  for (const json::value& item : values)
    fields.push_back({&item, fmt::format("{}[{}]", path_, fields.size()), reads_});
  return fields;
}

std::vector<int32_t> Field::token_ids(size_t limit) const {
  std::vector<int32_t> ids;
  for (const json::value& item : array(limit)) {
    const double id = double_or_nan(Field(item).numeric());
    if (id != std::floor(id) || id < 0 || id > INT32_MAX) {
      Field(item, fmt::format("{}[{}]", path_, ids.size())).refuse("a token id");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

std::string_view Field::text() const {
  if (!*this) return {};
  if (!is_string()) refuse("a string");
  return value_->get_string();
}

std::string Field::object_text() const {
  if (!*this) return {};
  if (!is_object()) refuse("an object");
  mark_read();
  return to_json(*value_);
}

std::string_view Field::one_of(std::initializer_list<std::string_view> choices) const {
  if (!*this || (is_string() && std::ranges::find(choices, text()) != choices.end())) return text();
  std::string listed;
  for (const std::string_view choice : choices)
    listed += fmt::format("{}{}", listed.empty() ? "" : ", ", choice);
  refuse("one of " + listed);
}

json::value Field::numeric() const {
  if (!is_string()) return is_number() ? *value_ : nullptr;
  std::string_view digits = text();
  digits.remove_prefix(std::min(digits.find_first_not_of(" +"), digits.size()));
  digits = digits.substr(0, digits.find_last_not_of(' ') + 1);
  json::value parsed;
  if (!parse_whole<int64_t>(digits, parsed) && !parse_whole<uint64_t>(digits, parsed))
    parse_whole<double>(digits, parsed);
  return parsed;
}

std::optional<bool> Field::boolean() const {
  if (!*this) return std::nullopt;
  if (value_->is_bool()) return value_->get_bool();
  if (*value_ == "true" || *value_ == "True" || *value_ == 1) return true;
  if (*value_ == "false" || *value_ == "False" || *value_ == 0) return false;
  refuse("true or false");
}

std::optional<int> Field::integer(int lowest, int highest) const {
  if (!*this) return std::nullopt;
  const double number = double_or_nan(numeric());
  if (number != std::floor(number)) refuse("an integer");
  if (number < lowest) refuse(fmt::format("at least {}", lowest));
  if (number > highest) refuse(fmt::format("at most {}", highest));
  return static_cast<int>(number);
}

std::optional<float> Field::number(double lowest, double highest) const {
  if (!*this) return std::nullopt;
  const double number = double_or_nan(numeric());
  if (std::isnan(number) || number < lowest || number > highest) {
    refuse(fmt::format("a number from {} to {}", lowest, highest));
  }
  return static_cast<float>(number);
}

void Field::refuse(std::string_view need) const {
  throw RequestError(path_, fmt::format("{} must be {}, but is {}", path_.empty() ? "the body" : path_, need,
                                        shown(value())));
}

}  // namespace sluice::api
