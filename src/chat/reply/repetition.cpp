#include "chat/reply/repetition.h"

#include <algorithm>
#include <string>

#include "sluice/error.h"

namespace sluice::chat {

RepetitionDetector::RepetitionDetector(const RepetitionDetection& settings) : settings_(settings) {
  if (settings.max_pattern_size == 0) return;
  const auto require = [](bool holds, const std::string& field, int value, const std::string& rule) {
    if (holds) return;
    throw RequestError("repetition_detection", "repetition_detection." + field + " must be " + rule +
                                                   ", got " + std::to_string(value));
  };
  const int largest = settings.max_pattern_size;
  require(largest > 0 && largest <= kMaxPatternSize, "max_pattern_size", largest,
          "from 0 to " + std::to_string(kMaxPatternSize));
  require(settings.min_pattern_size >= 0 && settings.min_pattern_size <= largest, "min_pattern_size",
          settings.min_pattern_size, "from 0 to max_pattern_size");
  require(settings.min_count >= 2, "min_count", settings.min_count, "at least 2");
  runs_.resize(largest + 1);
}

bool RepetitionDetector::repeats_with(text::Token token) {
  if (runs_.empty()) return false;
  bool repeats = false;
  const auto largest = std::min<int64_t>(settings_.max_pattern_size, std::ssize(tokens_));
  for (int64_t size = std::max(settings_.min_pattern_size, 1); size <= largest; ++size) {
    runs_[size] = token == tokens_[tokens_.size() - size] ? runs_[size] + 1 : 0;
    repeats |= runs_[size] >= size * (settings_.min_count - 1);
  }
  tokens_.push_back(token);
  return repeats;
}

bool LoopDetector::loops_with(text::Token token) {
  constexpr size_t kNgramSize = 12;
  constexpr size_t kMinRunTokens = 128;
  const size_t position = tokens_.size();
  tokens_.push_back(token);
  if (tokens_.size() < kNgramSize) return false;

  uint64_t ngram = 0;
  for (size_t i = 0; i < kNgramSize; ++i) ngram = (ngram + tokens_[position - i]) * 0x9E3779B97F4A7C15;
  size_t& seen = last_seen_.try_emplace(ngram, position).first->second;
  if (period_ > 0 && token == tokens_[position - period_]) {
    ++run_;
  } else {
    // Guess the period from this n-gram's last occurrence. An n-gram that occurs once per cycle gives the
    // true period, which then keeps matching.
    period_ = position - seen;
    run_ = period_ > 0 ? kNgramSize : 0;
  }
  seen = position;
  return run_ >= std::max(2 * period_, kMinRunTokens);
}

}  // namespace sluice::chat
