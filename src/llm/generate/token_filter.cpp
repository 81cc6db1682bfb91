#include "llm/generate/token_filter.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "llm/validation/checks.h"

namespace sluice::llm {
namespace {

using text::Token;

class FilteredReply final : public chat::Reply {
 public:
  FilteredReply(std::shared_ptr<chat::Reply> inner, std::shared_ptr<const TokenFilter> filter)
      : inner_(std::move(inner)), filter_(std::move(filter)) {}

  bool mask(std::span<uint32_t> allowed) override {
    if (!inner_->mask(allowed)) std::ranges::fill(allowed, ~0U);
    filter_->apply(generated_, allowed);
    is_stuck_ = std::ranges::all_of(allowed, [](uint32_t word) { return word == 0; });
    if (!is_stuck_) return true;
    throw std::runtime_error("allowed_token_ids and bad_words leave no token that may follow the first " +
                             std::to_string(generated_.size()));
  }

  Verdict accept(Token token) override {
    generated_.push_back(token);
    return inner_->accept(token);
  }

  std::vector<Event> take_events() override {
    std::vector<Event> events = inner_->take_events();
    if (auto* finished = events.empty() ? nullptr : std::get_if<Finished>(&events.back()))
      finished->grammar_failed |= is_stuck_;
    return events;
  }

  bool mask_is_costly() const override { return inner_->mask_is_costly(); }
  size_t validate(std::span<const Token> draft) const override { return inner_->validate(draft); }
  void finish(FinishReason reason, std::string error) override { inner_->finish(reason, std::move(error)); }
  const std::string& raw() const override { return inner_->raw(); }
  std::optional<Forced> forced() const override { return inner_->forced(); }
  bool may_stop() const override { return inner_->may_stop(); }
  bool has_stopped() const override { return inner_->has_stopped(); }

 private:
  std::shared_ptr<chat::Reply> inner_;
  std::shared_ptr<const TokenFilter> filter_;
  std::vector<Token> generated_;
  bool is_stuck_ = false;
};

}  // namespace

TokenFilter::TokenFilter(const SamplingParams& sampling, const text::Tokenizer& tokenizer, int vocab_size)
    : allowed_((vocab_size + 31) / 32, sampling.allowed_token_ids.empty() ? ~0U : 0U) {
  for (const Token token : sampling.allowed_token_ids) allowed_[token / 32] |= 1U << token % 32;
  for (const std::string& given : sampling.bad_words) {
    // A word has other tokens at the start of a text than after a space.
    const std::string word = given.substr(std::min(given.find_first_not_of(' '), given.size() - 1));
    for (const std::string& spelling : {word, " " + word}) {
      std::vector<Token> tokens = tokenizer.encode(spelling, false);
      if (tokens.empty()) refuse("bad_words", "words that have tokens", quote(given));
      if (tokens.back() < vocab_size) bad_words_.push_back(std::move(tokens));
    }
  }
}

void TokenFilter::apply(std::span<const Token> generated, std::span<uint32_t> mask) const {
  for (size_t word = 0; word < mask.size(); ++word) mask[word] &= word < allowed_.size() ? allowed_[word] : 0;
  for (const std::vector<Token>& tokens : bad_words_) {
    const std::span<const Token> start = std::span(tokens).first(tokens.size() - 1);
    if (start.size() <= generated.size() && std::ranges::equal(start, generated.last(start.size())))
      mask[tokens.back() / 32] &= ~(1U << tokens.back() % 32);
  }
}

std::shared_ptr<chat::Reply> with_filter(std::shared_ptr<chat::Reply> reply,
                                         std::shared_ptr<const TokenFilter> filter) {
  return filter ? std::make_shared<FilteredReply>(std::move(reply), std::move(filter)) : std::move(reply);
}

}  // namespace sluice::llm
