// Bodies of the type multipart/form-data.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice::api {

struct FormPart {
  std::string name;
  std::string_view content;  // within the body
};

// Throws RequestError.
std::vector<FormPart> parse_form(std::string_view content_type, std::string_view body);

}  // namespace sluice::api
