// Two streaming detectors of repeated output. Each is fed every token once.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "sluice/sampling_params.h"
#include "text/tokenizer.h"

namespace sluice::chat {

// Implements the request's `repetition_detection`: an n-gram repeated `min_count` times in a row.
class RepetitionDetector {
 public:
  static constexpr int kMaxPatternSize = 8192;

  // Throws RequestError for invalid settings.
  explicit RepetitionDetector(const RepetitionDetection& settings);

  bool repeats_with(text::Token token);

 private:
  RepetitionDetection settings_;
  std::vector<text::Token> tokens_;
  std::vector<int64_t> runs_;  // by pattern size: consecutive tokens equal to the one that far back
};

// Detects reasoning stuck in a loop: a passage of any length repeated three times, over enough tokens to rule
// out a list or a refrain.
class LoopDetector {
 public:
  bool loops_with(text::Token token);

 private:
  std::vector<text::Token> tokens_;
  std::unordered_map<uint64_t, size_t> last_seen_;  // n-gram hash to the position where it last ended
  size_t period_ = 0;
  size_t run_ = 0;
};

}  // namespace sluice::chat
