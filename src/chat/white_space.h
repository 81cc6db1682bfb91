#pragma once

#include <string_view>

namespace sluice::chat {

inline constexpr std::string_view kWhiteSpace = " \t\r\n";

constexpr bool is_space(int byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

constexpr std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kWhiteSpace) + 1);
}

constexpr std::string_view trim_start(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  return text;
}

constexpr std::string_view trim(std::string_view text) { return trim_start(trim_end(text)); }

}  // namespace sluice::chat
