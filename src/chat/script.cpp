#include "chat/script.h"

#include <algorithm>

#include "chat/white_space.h"

namespace sluice::chat {

Script::Script(const Processor& processor, std::string_view raw)
    : processor_(processor), tokens_(processor.tokenizer().encode_continuation(raw)) {}

Token Script::next(Reply& reply) {
  if (position_ >= forced_until_) {
    if (const auto forced = reply.forced()) skip_to(*forced);
  }
  const std::span<const Token> stops = processor_.stop_tokens();
  const auto is_stop = [&](Token token) { return std::ranges::count(stops, token) > 0; };
  while (position_ + 1 < tokens_.size() && is_stop(tokens_[position_]) && !reply.may_stop()) ++position_;
  if (position_ < tokens_.size()) return tokens_[position_++];
  return stops.empty() ? 0 : stops[0];
}

void Script::skip_to(const Reply::Forced& forced) {
  const text::Tokenizer& tokenizer = processor_.tokenizer();
  std::string rest;
  for (size_t i = position_; i < tokens_.size(); ++i) rest += tokenizer.bytes(tokens_[i]);
  const size_t at = rest.find(forced.marker);
  if (!forced.inserted) {
    if (at == 0 || at == std::string::npos) return;
    tokens_ = tokenizer.encode_continuation(std::string_view(rest).substr(at));
    position_ = forced_until_ = 0;
    return;
  }
  tokens_ = tokenizer.encode_continuation(forced.text);
  position_ = 0;
  forced_until_ = tokens_.size();
  if (at == std::string::npos) return;
  const std::string_view after = trim_start(std::string_view(rest).substr(at + forced.marker.size()));
  std::ranges::copy(tokenizer.encode_continuation(after), std::back_inserter(tokens_));
}

}  // namespace sluice::chat
