// For a prompt whose publisher's encoder tokenizes its parts separately.
#pragma once

#include <string_view>

#include "text/tokenizer.h"

namespace sluice::text {

// A Unicode noncharacter that no token may span, and that produces none. Before kEscapeMark, it is a literal
// U+FDD1.
inline constexpr std::string_view kSegmentBreak = "\xEF\xB7\x91";

inline size_t find_segment_break(std::string_view escaped) {
  size_t at = escaped.find(kSegmentBreak);
  while (at != std::string_view::npos && escaped.substr(at + kSegmentBreak.size()).starts_with(kEscapeMark))
    at = escaped.find(kSegmentBreak, at + 1);
  return at;
}

}  // namespace sluice::text
