// Keeps control tokens that are spelled in a client's text from being tokens, so that only the template can
// open a turn. It puts text::kMark inside each such spelling; the template carries the marks along unharmed.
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
  // With `enabled` false it only keeps a client's own marks apart from ours.
  Escaper(const text::Tokenizer& tokenizer, const Dialect& dialect, std::string_view chat_template,
          bool enabled);

  std::string text(std::string_view text) const { return mark(text, control_); }
  // Every key and string.
  json::value strings(const json::value& value) const;
  // A past answer may hold the model's reasoning between its markers, for the template to take out.
  std::string answer(std::string_view text) const;
  // A reply that the client begins may open a call too.
  std::string prefill(std::string_view text) const { return mark(text, all_but_dialect_); }

 private:
  static std::string mark(std::string_view text, const text::MultiStringMatcher& spellings);

  text::MultiStringMatcher control_;
  std::vector<std::string> reasoning_markers_;
  text::MultiStringMatcher all_but_dialect_;
};

std::string without_marks(std::string_view marked);

}  // namespace sluice::chat
