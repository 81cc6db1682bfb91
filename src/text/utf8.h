// Keeping text whole where bytes arrive in arbitrary pieces.
#pragma once

#include <string>
#include <string_view>

namespace sluice::text {

// Passes on whole characters only. Bytes that can never be one become U+FFFD.
class Utf8Stream {
 public:
  void push(std::string_view bytes, std::string& out);
  // Ends the stream: the start of a character that is still held becomes U+FFFD.
  void flush(std::string& out);
  bool inside_character() const { return !held_.empty(); }

 private:
  std::string held_;
};

std::string to_valid_utf8(std::string_view bytes);

// Where the character that holds byte `at` starts.
size_t character_start(std::string_view text, size_t at);

// Letter by letter. `text` is valid UTF-8.
std::string lower_case(std::string_view text);

void append_code_point(char32_t code_point, std::string& out);

}  // namespace sluice::text
