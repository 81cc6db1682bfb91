#include "chat/reply/marker_tokens.h"

#include <algorithm>

#include "chat/white_space.h"

namespace sluice::chat {
namespace {

// The marker with which the template closes the assistant's turn, or empty. A fine-tune learns to write it,
// and its configs often still name only the base model's end token.
std::string_view turn_closer(const text::Tokenizer& tokenizer, const Dialect& dialect,
                             std::string_view text) {
  text = trim_start(text);
  for (const std::string_view wrapper : dialect.answer_close) {
    if (text.starts_with(wrapper)) text = trim_start(text.substr(wrapper.size()));
  }
  std::string_view closer;
  for (const text::AddedToken& token : tokenizer.added_tokens()) {
    const bool is_marker = token.special || token.text.starts_with('<') || token.text.starts_with('[');
    if (is_marker && token.text.size() > closer.size() && text.starts_with(token.text)) closer = token.text;
  }
  if (closer.empty() && text.starts_with('<') && is_control_marker(first_part(text)))
    closer = first_part(text);
  return closer.empty() || dialect.uses(closer) ? std::string_view() : closer;
}

}  // namespace

MarkerTokens::MarkerTokens(const text::Tokenizer& tokenizer, const Dialect& dialect, const Assets& assets,
                           std::string_view after_answer) {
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
  std::vector<std::string_view> spellings = dialect.stops;
  const std::string_view closer = turn_closer(tokenizer, dialect, after_answer);
  if (!closer.empty() && std::ranges::count(spellings, closer) == 0) spellings.push_back(closer);
  for (const std::string_view stop : spellings) {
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
