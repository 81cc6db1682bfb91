#include "text/utf8.h"

#include <clocale>
#include <cwctype>

namespace sluice::text {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// 0 for a byte that begins no character.
size_t character_size(unsigned char first) {
  if (first < 0x80) return 1;
  if (first < 0xC2 || first > 0xF4) return 0;
  return first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
}

// The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
bool continues(std::string_view start, unsigned char byte) {
  const auto first = static_cast<unsigned char>(start.size() == 1 ? start[0] : 0);
  const int lowest = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
  const int highest = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
  return byte >= lowest && byte <= highest;
}

}  // namespace

void Utf8Stream::push(std::string_view bytes, std::string& out) {
  for (const char byte : bytes) {
    if (!held_.empty() && continues(held_, byte)) {
      held_ += byte;
      if (held_.size() < character_size(held_[0])) continue;
      out += held_;
      held_.clear();
      continue;
    }
    flush(out);
    const size_t size = character_size(byte);
    if (size == 0) {
      out += kReplacement;
    } else {
      (size == 1 ? out : held_) += byte;
    }
  }
}

void Utf8Stream::flush(std::string& out) {
  if (!held_.empty()) out += kReplacement;
  held_.clear();
}

std::string to_valid_utf8(std::string_view bytes) {
  std::string out;
  Utf8Stream stream;
  stream.push(bytes, out);
  stream.flush(out);
  return out;
}

size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && (static_cast<unsigned char>(text[at]) & 0xC0) == 0x80) --at;
  return at;
}

std::string lower_case(std::string_view text) {
  static const locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  std::string lowered;
  for (size_t at = 0; at < text.size();) {
    const size_t size = character_size(text[at]);
    wint_t letter = static_cast<unsigned char>(text[at]) & (size == 1 ? 0x7F : 0x7F >> size);
    for (size_t i = 1; i < size; ++i) letter = letter << 6 | (text[at + i] & 0x3F);
    append_code_point(unicode != nullptr ? towlower_l(letter, unicode) : std::towlower(letter), lowered);
    at += size;
  }
  return lowered;
}

void append_code_point(char32_t code_point, std::string& out) {
  if (code_point > 0x10FFFF || (code_point >= 0xD800 && code_point <= 0xDFFF)) {
    out += kReplacement;
    return;
  }
  const int following = code_point < 0x80 ? 0 : code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
  constexpr unsigned char kFirstBits[] = {0x00, 0xC0, 0xE0, 0xF0};
  out += static_cast<char>(kFirstBits[following] | (code_point >> (6 * following)));
  for (int i = following - 1; i >= 0; --i) out += static_cast<char>(0x80 | ((code_point >> (6 * i)) & 0x3F));
}

}  // namespace sluice::text
