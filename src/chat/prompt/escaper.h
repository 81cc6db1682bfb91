// Prevents special token injection: control tokens typed in a client's text are tokenized as plain text, so
// only the chat template can open a turn. text::kEscapeMark is inserted into each one, and passes through the
// template unchanged.
#pragma once

#include <string>
#include <string_view>

#include "chat/dialects/dialect.h"
#include "chat/schema.h"
#include "text/multi_string_matcher.h"
#include "text/tokenizer.h"

namespace sluice::chat {

class Escaper {
 public:
  // With `enabled` false, it escapes only kEscapeMark itself.
  Escaper(const text::Tokenizer& tokenizer, const Dialect& dialect, std::string_view chat_template,
          bool enabled);

  std::string text(std::string_view text) const { return escape(text, control_); }
  // Escapes every key and string.
  json::value strings(const json::value& value) const;
  // For a past assistant message. Keeps the reasoning markers, so that the template can strip reasoning.
  std::string answer(std::string_view text) const;
  // For `continue_final_message`. Keeps all the dialect's markers, since a prefill may open a tool call.
  std::string prefill(std::string_view text) const { return escape(text, all_but_dialect_); }

 private:
  static std::string escape(std::string_view text, const text::MultiStringMatcher& control_tokens);

  text::MultiStringMatcher control_;
  std::vector<std::string> reasoning_markers_;
  text::MultiStringMatcher all_but_dialect_;
};

std::string unescape(std::string_view escaped);

}  // namespace sluice::chat
