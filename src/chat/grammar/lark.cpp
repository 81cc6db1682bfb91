#include "chat/grammar/lark.h"

#include <cctype>

#include "chat/parser/strings.h"
#include "chat/white_space.h"

namespace sluice::chat {

std::string Lark::define(std::string_view prefix, const std::string& body) {
  const auto [entry, is_new] = names_.try_emplace(std::string(prefix) + body);
  if (is_new) {
    entry->second = std::string(prefix) + std::to_string(count_++);
    add(entry->second, body);
  }
  return entry->second;
}

void Lark::add(std::string_view name, std::string_view body) {
  text_.append(name).append(": ").append(body).append("\n");
}

std::string Lark::with_start(std::string_view body) const {
  return "start: " + std::string(body) + "\n" + text_;
}

std::string literal(std::string_view text) {
  std::string quoted;
  append_quoted(text, quoted);
  return quoted;
}

std::string exactly(std::string_view marker) {
  std::string sequence = " ";
  for (; !marker.empty() && is_space(marker[0]); marker.remove_prefix(1))
    sequence += literal(marker.substr(0, 1)) + " ";
  return marker.empty() ? sequence : sequence + literal(marker) + " ";
}

std::string any_of(const std::vector<std::string>& choices) {
  std::string text;
  for (const std::string& choice : choices) text.append(text.empty() ? "(" : " | ").append(choice);
  return text + ")";
}

std::string escape_regex(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string pattern;
  for (const char byte : text) {
    const auto code = static_cast<unsigned char>(byte);
    if (code >= 0x80 || std::isalnum(code) != 0) {
      pattern += byte;
    } else {
      pattern += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    }
  }
  return pattern;
}

std::string between_slashes(std::string_view pattern) {
  std::string text = "/";
  for (size_t i = 0; i < pattern.size(); ++i) {
    const bool escaped = pattern[i] == '\\' && i + 1 < pattern.size();
    if (escaped) ++i;
    if (pattern[i] == '/' || pattern[i] == '\n' || pattern[i] == '\r') {
      text += escape_regex(pattern.substr(i, 1));
    } else {
      text.append(escaped ? "\\" : "").append(1, pattern[i]);
    }
  }
  return text + "/";
}

}  // namespace sluice::chat
