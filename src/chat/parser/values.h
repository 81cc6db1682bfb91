// Reads JSON, Gemma's form and Python literals, with the slips that models make in them, and writes JSON.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "chat/parser/input.h"
#include "chat/parser/strings.h"

namespace sluice::chat {

class ValueReader {
 public:
  // With `forgiving`, a missing comma or quote is supplied too, and `call_close` may stand for the last
  // brace.
  ValueReader(Input& input, Syntax syntax, bool forgiving = false, std::string_view call_close = {})
      : input_(input), syntax_(syntax), forgiving_(forgiving), call_close_(call_close) {}

  Task value(std::string& json);
  // At `{` or `(`: an object, of which the last brace is not written.
  Task arguments(std::string& json);

 private:
  Task container(bool is_object, std::string& json);
  Task key(std::string& json);
  Task word(std::string& json);
  Task gemma_text_without_opener(std::string& json);
  Task skip_space(std::string& json);

  Input& input_;
  Syntax syntax_;
  bool forgiving_;
  std::string_view call_close_;
  std::string closers_;  // of the open containers, innermost first
};

// The JSON for a whole text that is one JSON value or Python literal.
std::optional<std::string> literal_to_json(std::string_view text);

}  // namespace sluice::chat
