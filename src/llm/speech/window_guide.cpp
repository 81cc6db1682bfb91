#include "llm/speech/window_guide.h"

#include <algorithm>
#include <cmath>

namespace sluice::llm {
namespace {

void suppress(std::span<float> logits, size_t first, size_t end) {
  end = std::min(end, logits.size());
  if (first < end) std::ranges::fill(logits.subspan(first, end - first), -INFINITY);
}

double log_sum(std::span<const float> logits) {
  const float highest = std::ranges::max(logits);
  if (highest == -INFINITY) return highest;
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - highest);
  return highest + std::log(sum);
}

}  // namespace

WindowGuide::WindowGuide(const models::SpeechRules& rules, std::optional<Token> language, bool translates,
                         bool timestamps)
    : rules_(rules), language_(language), timestamps_(timestamps) {
  if (!rules.languages.empty())
    header_ = {language.value_or(0), translates ? rules.translate : rules.transcribe};
  if (!timestamps) header_.push_back(rules.no_timestamps);
}

void WindowGuide::detect_language(std::span<const float> logits) {
  no_speech_ = std::exp(logits[rules_.no_speech()] - log_sum(logits));
  if (language_ || rules_.languages.empty()) return;
  language_ = header_.front() = std::ranges::max_element(rules_.languages, {}, [&](const auto& entry) {
                                  return logits[entry.second];
                                })->second;
}

void WindowGuide::adjust(std::span<float> logits) {
  if (taken_ == 0) detect_language(logits);
  if (taken_ < header_.size()) {
    suppress(logits, 0, logits.size());
    logits[header_[taken_]] = 0;
    return;
  }
  for (const Token token : rules_.suppressed) logits[token] = -INFINITY;
  if (tokens_.empty()) {
    for (const Token token : rules_.suppressed_first) logits[token] = -INFINITY;
  }
  if (timestamps_) apply_timestamp_rules(logits);
}

// Timestamps come in pairs around a segment, and never decrease.
void WindowGuide::apply_timestamp_rules(std::span<float> logits) const {
  const Token first_time = rules_.first_time();
  const auto is_time = [&](Token token) { return token >= first_time; };
  const size_t count = tokens_.size();
  const bool after_time = count > 0 && is_time(tokens_[count - 1]);
  const bool has_closed = after_time && count > 1 && !is_time(tokens_[count - 2]);

  logits[rules_.no_timestamps] = -INFINITY;
  if (has_closed) suppress(logits, 0, rules_.end);
  if (after_time && !has_closed) suppress(logits, first_time, logits.size());
  if (const auto last = std::find_if(tokens_.rbegin(), tokens_.rend(), is_time); last != tokens_.rend())
    suppress(logits, first_time, *last + (has_closed ? 0 : 1));
  if (count == 0) {
    suppress(logits, 0, first_time);
    suppress(logits, first_time + rules_.latest_first_time + 1, logits.size());
  }
  // A timestamp's probability is spread over many tokens, so their sum is compared.
  if (log_sum(logits.subspan(first_time)) > std::ranges::max(logits.first(first_time)))
    suppress(logits, 0, first_time);
}

Verdict WindowGuide::accept(Token token) {
  ++taken_;
  if (token == rules_.end) return Verdict::kStop;
  if (past_header()) tokens_.push_back(token);
  return Verdict::kGoOn;
}

}  // namespace sluice::llm
