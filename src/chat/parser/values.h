// Parses JSON, Gemma's syntax and Python literals, repairs the mistakes that models make, and writes JSON.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "chat/dialects/dialect.h"
#include "chat/parser/input.h"
#include "chat/parser/strings.h"

namespace sluice::chat {

class ValueParser {
 public:
  // With `lenient`, a missing comma or quote is repaired too, and `call_close` may replace the closing brace.
  ValueParser(Input& input, LiteralSyntax syntax, bool lenient = false, std::string_view call_close = {},
              std::string_view quote = kGemmaQuote)
      : input_(input), syntax_(syntax), lenient_(lenient), call_close_(call_close), quote_(quote) {}

  Task value(std::string& json);
  // Parses the object at `{` or `(`, and writes it without its closing brace.
  Task arguments(std::string& json);
  // Likewise for null, or a JSON-encoded string as in the OpenAI API, which some models write. On failure
  // `json` is unchanged.
  Task encoded_arguments(std::string& json);

 private:
  Task container(bool is_object, std::string& json);
  Task key(std::string& json);
  Task word(std::string& json);
  Task gemma_text_without_opener(std::string& json);
  Task skip_space(std::string& json);

  Input& input_;
  LiteralSyntax syntax_;
  bool lenient_;
  std::string_view call_close_;
  std::string_view quote_;
  std::string closers_;  // of the open containers, innermost first
};

// The text of a JSON string, or empty for anything else.
std::string string_of(std::string_view json);

// Converts a text that is exactly one JSON value or Python literal to JSON.
std::optional<std::string> literal_to_json(std::string_view text);

}  // namespace sluice::chat
