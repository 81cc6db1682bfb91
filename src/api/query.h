// URL query parameters, validated like the fields of a body.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "api/field.h"

namespace sluice::api {

// Its readers throw RequestError. Of parameters with one name, the last counts.
class Query {
 public:
  explicit Query(std::string_view text);

  // A string, or absent. The Query must outlive it.
  Field operator[](std::string_view name) const { return Field(parameters_)[name]; }
  std::optional<bool> boolean(std::string_view name) const;
  std::optional<int> integer(std::string_view name, int lowest, int highest = INT_MAX) const;

 private:
  json::value parameters_ = json::object();
};

// A percent sign with no two hexadecimal digits after it stays as it is.
std::string percent_decoded(std::string_view text);

}  // namespace sluice::api
