// UTF-8 handling for the incremental detokenizer, whose tokens may end in the middle of a character.
#pragma once

#include <string>
#include <string_view>

namespace sluice::text {

// Emits only complete characters. Invalid bytes become U+FFFD.
class Utf8Stream {
 public:
  void push(std::string_view bytes, std::string& out);
  // Ends the stream: a buffered incomplete character becomes U+FFFD.
  void flush(std::string& out);
  bool inside_character() const { return !held_.empty(); }

 private:
  std::string held_;
};

std::string to_valid_utf8(std::string_view bytes);

// Where the character that holds byte `at` starts.
size_t character_start(std::string_view text, size_t at);

// Lower-cases each code point on its own. `text` must be valid UTF-8.
std::string lower_case(std::string_view text);

void append_code_point(char32_t code_point, std::string& out);

}  // namespace sluice::text
