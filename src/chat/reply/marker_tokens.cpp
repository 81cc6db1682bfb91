#include "chat/reply/marker_tokens.h"

#include <algorithm>

namespace sluice::chat {

MarkerTokens::MarkerTokens(const text::Tokenizer& tokenizer, const Dialect& dialect, const Assets& assets) {
  for (const text::AddedToken& token : tokenizer.added_tokens()) {
    if (token.special && dialect.uses(token.text)) parsed_specials.push_back(token.id);
    if (!dialect.reasoning.open.empty() && token.text == dialect.reasoning.open[0])
      reasoning_opener = token.id;
    const auto opens = [&](const ToolCallFormat& format) {
      return format.confidence == Confidence::kUnambiguous && format.trigger() == token.text;
    };
    if (std::ranges::any_of(dialect.call_formats, opens)) call_openers.push_back(token.id);
  }

  // A checkpoint's EOS list may include a marker that ends only one message of a turn, such as Harmony's
  // <|end|>. That must not stop generation.
  const auto add_stop = [&](Token token) {
    if (token >= 0 && std::ranges::count(stops, token) + std::ranges::count(parsed_specials, token) == 0)
      stops.push_back(token);
  };
  if (const auto eos = assets.special_tokens.find("eos_token"); eos != assets.special_tokens.end()) {
    add_stop(tokenizer.find(eos->second).value_or(-1));
  }
  std::ranges::for_each(assets.stop_tokens, add_stop);
  for (const std::string_view stop : dialect.stops) {
    if (const std::optional<Token> token = tokenizer.find(stop)) {
      add_stop(*token);
    } else {
      end_markers.emplace_back(stop);
    }
  }

  const ReasoningMarkers& reasoning = dialect.reasoning;
  if (!reasoning.close.empty()) {
    reasoning_closer =
        tokenizer.encode_continuation(reasoning.before_close + reasoning.close[0] + reasoning.after_close);
  }
}

}  // namespace sluice::chat
