#include "api/query.h"

#include <algorithm>
#include <charconv>

namespace sluice::api {

Query::Query(std::string_view text) {
  while (!text.empty()) {
    std::string pair(text.substr(0, text.find('&')));
    text.remove_prefix(std::min(text.size(), pair.size() + 1));
    std::ranges::replace(pair, '+', ' ');
    const size_t sign = std::min(pair.find('='), pair.size());
    parameters_.get_object()[percent_decoded(pair.substr(0, sign))] =
        percent_decoded(pair.substr(std::min(sign + 1, pair.size())));
  }
}

// Python's clients write True and False.
std::optional<bool> Query::boolean(std::string_view name) const {
  const Field field = (*this)[name];
  const std::string_view text = field.text();
  if (text == "true" || text == "True" || text == "1") return true;
  if (text == "false" || text == "False" || text == "0") return false;
  return field.boolean();
}

std::optional<int> Query::integer(std::string_view name, int lowest, int highest) const {
  return (*this)[name].integer(lowest, highest);
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view digits = text.substr(at + 1, 2);
    unsigned byte = 0;
    const bool escaped = text[at] == '%' && digits.size() == 2 &&
                         std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end();
    decoded += escaped ? static_cast<char>(byte) : text[at];
    if (escaped) at += 2;
  }
  return decoded;
}

}  // namespace sluice::api
