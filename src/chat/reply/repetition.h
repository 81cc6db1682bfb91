// Two ways to notice that a model repeats itself. Both see each token once.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "sluice/sampling_params.h"
#include "text/tokenizer.h"

namespace sluice::chat {

// The client's `repetition_detection`: a pattern of a given size, a given number of times in a row.
class PatternCounter {
 public:
  static constexpr int kLargestPattern = 8192;

  // Throws RequestError for settings that make no sense.
  explicit PatternCounter(const RepetitionDetection& settings);

  bool repeats_with(text::Token token);

 private:
  RepetitionDetection settings_;
  std::vector<text::Token> tokens_;
  std::vector<int64_t> runs_;  // by size: how many tokens in a row equal the one that far back
};

// The server's own watch on reasoning: a passage of any length, three times over and for long enough that it
// is no list or refrain.
class LoopDetector {
 public:
  bool loops_with(text::Token token);

 private:
  std::vector<text::Token> tokens_;
  std::unordered_map<uint64_t, size_t> last_seen_;  // where each phrase last ended
  size_t period_ = 0;
  size_t run_ = 0;
};

}  // namespace sluice::chat
