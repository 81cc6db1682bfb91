// A field of a request body. Reading it checks its type, and errors name the field's path and value.
#pragma once

#include <climits>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/json.h"

namespace sluice::api {

struct FieldReads;

// A view: the JSON value must outlive it. Null reads as absent. A number or a boolean may come as a string,
// as pydantic allows. Every method may throw RequestError.
class Field {
 public:
  explicit Field(const json::value& value, std::string path = {}) : Field(&value, std::move(path), nullptr) {}
  // Notes in `reads` what is read of it and of its parts.
  Field(const json::value& value, FieldReads& reads) : Field(&value, {}, &reads) {}

  explicit operator bool() const { return value_ != nullptr; }
  bool is_string() const { return value_ != nullptr && value_->is_string(); }
  bool is_array() const { return value_ != nullptr && value_->is_array(); }
  bool is_object() const { return value_ != nullptr && value_->is_object(); }
  bool is_number() const { return value_ != nullptr && value_->is_number(); }
  const std::string& path() const { return path_; }
  const json::value& value() const;

  Field operator[](std::string_view key) const;
  // This field if it is present, and else `other`.
  Field or_else(const Field& other) const { return *this ? *this : other; }
  const Field& required() const;

  // These take an absent field as empty.
  std::vector<Field> items(size_t limit = SIZE_MAX) const;
  std::vector<int32_t> token_ids(size_t limit = SIZE_MAX) const;
  std::string_view text() const;
  std::string object_text() const;  // a JSON object, written out
  std::string_view one_of(std::initializer_list<std::string_view> choices) const;

  // The number that it is or spells, with every digit of an integer; else null.
  json::value numeric() const;
  std::optional<bool> boolean() const;
  std::optional<int> integer(int lowest = INT_MIN, int highest = INT_MAX) const;
  std::optional<float> number(double lowest, double highest) const;

  // For the log of ignored fields: this object is used whole, or is left out for its `type`.
  void mark_read() const;
  void mark_left_out() const;

  // `need` completes "PATH must be ...".
  [[noreturn]] void refuse(std::string_view need) const;

 private:
  Field(const json::value* value, std::string path, FieldReads* reads)
      : value_(value != nullptr && value->is_null() ? nullptr : value),
        path_(std::move(path)),
        reads_(reads) {}

  const json::array& array(size_t limit) const;

  const json::value* value_;
  std::string path_;
  FieldReads* reads_;
};

}  // namespace sluice::api
