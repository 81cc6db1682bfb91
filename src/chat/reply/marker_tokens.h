// The tokens that a dialect gives a meaning to.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "chat/assets.h"
#include "chat/dialects/dialect.h"

namespace sluice::chat {

struct MarkerTokens {
  MarkerTokens(const text::Tokenizer& tokenizer, const Dialect& dialect, const Assets& assets);

  std::vector<Token> stops;
  // The dialect's stops that this vocabulary can only spell out. A stop that has a token is text when
  // spelled.
  std::vector<std::string> spelled_stops;
  std::vector<Token> parsed_specials;  // the parser sees these even where special tokens are skipped
  std::vector<Token> call_openers;
  std::optional<Token> reasoning_opener;
  std::vector<Token> reasoning_closer;  // what the server says to end a block
};

}  // namespace sluice::chat
