#include "api/score_aligner.h"

#include <algorithm>

namespace sluice::api {

void ScoreAligner::add(std::span<const ScoredPosition> scores) {
  for (const ScoredPosition& score : scores) ends_.push_back(bytes_.append(score.chosen.bytes).size());
}

ScoreAligner::Range ScoreAligner::take(std::string_view text) {
  // It is not found if bytes that were not UTF-8 have been replaced.
  if (const size_t start = bytes_.find(text, position_); start != std::string::npos) {
    while (next_token_ < ends_.size() && ends_[next_token_] <= start) ++next_token_;
    position_ = start + text.size();
  } else {
    position_ = bytes_.size();
  }
  const size_t first = next_token_;
  while (next_token_ < ends_.size() && (next_token_ == 0 || ends_[next_token_ - 1] < position_))
    ++next_token_;
  return {first, next_token_};
}

void ScoreAligner::skip() {
  if (ends_.size() < 2) return;
  position_ = std::max(position_, ends_[ends_.size() - 2]);
  next_token_ = std::max(next_token_, ends_.size() - 1);
}

}  // namespace sluice::api
