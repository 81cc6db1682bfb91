// The token ids of a dialect's markers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "chat/assets.h"
#include "chat/dialects/dialect.h"

namespace sluice::chat {

struct MarkerTokens {
  // `after_answer` is what the chat template writes after an assistant's answer.
  MarkerTokens(const text::Tokenizer& tokenizer, const Dialect& dialect, const Assets& assets,
               std::string_view after_answer);

  std::vector<Token> stops;
  // The dialect's stop markers that have no token in this vocabulary, and so are matched as strings. One that
  // has a token stops generation only as that token.
  std::vector<std::string> end_markers;
  std::vector<Token> parsed_specials;  // passed to the parser even with `skip_special_tokens`
  std::vector<Token> call_openers;
  std::optional<Token> reasoning_opener;
  std::vector<Token> reasoning_closer;  // inserted to force-close reasoning
};

}  // namespace sluice::chat
