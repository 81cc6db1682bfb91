#include "chat/parser/strings.h"

#include <cctype>
#include <charconv>

#include "chat/white_space.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

// Does not move.
Task peek_hex(Input& input, size_t ahead, size_t count, uint32_t& value) {
  std::string digits;
  while (digits.size() < count) {
    const int byte = co_await input.peek(ahead + digits.size());
    if (std::isxdigit(byte) == 0) co_return false;
    digits += static_cast<char>(byte);
  }
  std::from_chars(digits.data(), digits.data() + count, value, 16);
  co_return true;
}

// At \u. Half of a surrogate pair would make the whole call invalid for a strict client.
Task read_utf16_escape(Input& input, std::string& json) {
  const size_t start = input.position();
  uint32_t first = 0;
  uint32_t second = 0;
  if (!co_await peek_hex(input, 2, 4, first)) co_return false;
  input.advance(6);
  if (first >> 10 == 0x36 && co_await input.at("\\u")) {
    if (co_await peek_hex(input, 2, 4, second) && second >> 10 == 0x37) input.advance(6);
  }
  const bool lone = first >> 11 == 0x1B && input.position() == start + 6;
  json += lone ? "\\ufffd" : input.since(start);
  co_return true;
}

// At a backslash. One that begins no escape stands for itself.
Task read_escape(Input& input, LiteralSyntax syntax, std::string& json) {
  const int letter = co_await input.peek(1);
  if (letter == Input::kEnd) co_return false;
  if (letter == 'u' && co_await read_utf16_escape(input, json)) co_return true;
  if (syntax == LiteralSyntax::kPython && (letter == 'x' || letter == 'U')) {
    const size_t digits = letter == 'x' ? 2 : 8;
    if (uint32_t code_point = 0; co_await peek_hex(input, 2, digits, code_point)) {
      std::string character;
      text::append_code_point(code_point, character);
      for (const char byte : character) append_escaped(byte, json);
      input.advance(2 + digits);
      co_return true;
    }
  }
  const bool known = std::string_view("\"\\/bfnrt").find(static_cast<char>(letter)) != std::string_view::npos;
  if (known) json += '\\';
  if (known || letter == '\'') {
    json += static_cast<char>(letter);
    input.advance(2);
  } else {
    json += "\\\\";
    input.advance();
  }
  co_return true;
}

// At a comma inside a Gemma string: whether `key:` and an opening delimiter follow, which means that the
// model left out this string's closing delimiter.
Task sees_next_string_member(Input& input, std::string_view delimiter) {
  constexpr size_t kMaxKeyBytes = 64;
  size_t ahead = 1;
  for (; ahead <= kMaxKeyBytes; ++ahead) {
    const int byte = co_await input.peek(ahead);
    if (std::isalnum(byte) == 0 && byte != '_' && byte != '-' && (byte != ' ' || ahead > 1)) break;
  }
  if (ahead == 1 || !co_await input.at(":", ahead)) co_return false;
  if (!co_await input.at(delimiter, ahead + 1)) co_return false;
  const int next = co_await input.peek(ahead + 1 + delimiter.size());
  co_return next != ',' && next != '}' && next != ']' && next != ')' && next != Input::kEnd &&
      !is_space(next);
}

// Whether the call's last brackets and its closer are next, with nothing after them but another call.
Task sees_call_end(Input& input, const std::string& ending) {
  if (!co_await input.at(ending)) co_return false;
  const size_t start = input.position();
  input.advance(ending.size());
  bool ends = co_await input.sees("<|tool_call>");
  if (!ends) ends = co_await input.sees_end() && !input.truncated();
  input.rewind(start);
  co_return ends;
}

}  // namespace

void append_escaped(char byte, std::string& json) {
  constexpr std::string_view kNamed = "\"\\\n\r\t";
  if (const size_t named = kNamed.find(byte); named != std::string_view::npos) {
    json += '\\';
    json += "\"\\nrt"[named];
  } else if (static_cast<unsigned char>(byte) < 0x20) {
    json += byte < 0x10 ? "\\u000" : "\\u001";
    json += "0123456789abcdef"[byte & 0xF];
  } else {
    json += byte;
  }
}

void append_quoted(std::string_view text, std::string& json) {
  json += '"';
  for (const char byte : text) append_escaped(byte, json);
  json += '"';
}

Task read_quoted_string(Input& input, LiteralSyntax syntax, std::string_view delimiter, std::string& json) {
  std::string quote(3, static_cast<char>(co_await input.peek()));
  if (syntax != LiteralSyntax::kPython || !co_await input.at(quote)) quote.resize(1);
  input.advance(quote.size());
  json += '"';
  while (!co_await input.at(quote)) {
    const int byte = co_await input.peek();
    if (byte == Input::kEnd) co_return false;
    if (byte == '<' && syntax == LiteralSyntax::kGemma && co_await input.at(delimiter)) {
      quote = delimiter;
    } else if (byte == '\\') {
      if (!co_await read_escape(input, syntax, json)) co_return false;
    } else {
      append_escaped(static_cast<char>(byte), json);
      input.advance();
    }
  }
  input.advance(quote.size());
  json += '"';
  co_return true;
}

Task read_gemma_string(Input& input, std::string_view delimiter, std::string closers, std::string& json) {
  const std::string ending = std::move(closers) + "<tool_call|>";
  input.advance(delimiter.size());
  json += '"';
  while (true) {
    const int byte = co_await input.peek();
    if (byte == Input::kEnd) co_return false;
    if (byte == '<' && co_await input.at(delimiter)) {
      input.advance(delimiter.size());
      break;
    }
    if (byte == ',' && co_await sees_next_string_member(input, delimiter)) break;
    if (byte == ending[0] && co_await sees_call_end(input, ending)) break;
    input.advance();
    if (byte == '"' && co_await sees_call_end(input, ending)) break;
    append_escaped(static_cast<char>(byte), json);
  }
  json += '"';
  co_return true;
}

}  // namespace sluice::chat
