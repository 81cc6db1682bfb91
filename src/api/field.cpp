#include "api/field.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "sluice/error.h"

namespace sluice::api {
namespace {

std::string shown(const json::value& value) {
  if (value.is_string()) return excerpt(value.get_string());
  if (value.is_array()) return fmt::format("an array of {} items", value.get_array().size());
  return value.is_object() ? "an object" : to_json(value);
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
  return {*this ? value_->get_object().if_contains(key) : nullptr, std::move(path)};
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
    fields.emplace_back(item, fmt::format("{}[{}]", path_, fields.size()));
  return fields;
}

std::vector<int32_t> Field::token_ids(size_t limit) const {
  std::vector<int32_t> ids;
  for (const json::value& item : array(limit)) {
    if (!item.is_int64() || item.get_int64() < 0 || item.get_int64() > INT32_MAX) {
      Field(item, fmt::format("{}[{}]", path_, ids.size())).refuse("a token id");
    }
    ids.push_back(static_cast<int32_t>(item.get_int64()));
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
  return to_json(*value_);
}

std::string_view Field::one_of(std::initializer_list<std::string_view> choices) const {
  if (!*this || (is_string() && std::ranges::find(choices, text()) != choices.end())) return text();
  std::string listed;
  for (const std::string_view choice : choices)
    listed += fmt::format("{}{}", listed.empty() ? "" : ", ", choice);
  refuse("one of " + listed);
}

std::optional<bool> Field::boolean() const {
  if (!*this) return std::nullopt;
  if (!value_->is_bool()) refuse("true or false");
  return value_->get_bool();
}

std::optional<int> Field::integer(int lowest, int highest) const {
  if (!*this) return std::nullopt;
  const double number = is_number() ? value_->to_number<double>() : NAN;
  if (number != std::floor(number)) refuse("an integer");
  if (number < lowest) refuse(fmt::format("at least {}", lowest));
  if (number > highest) refuse(fmt::format("at most {}", highest));
  return static_cast<int>(number);
}

std::optional<float> Field::number(double lowest, double highest) const {
  if (!*this) return std::nullopt;
  const double number = is_number() ? value_->to_number<double>() : NAN;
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
