// How much one sequence should draft, learnt from how its drafts fared.
#pragma once

#include <algorithm>

namespace sluice::engine {

// On a CPU every drafted token costs a good part of a step, so drafts start short and earn their length.
class Backoff {
 public:
  // The length to draft in this step; 0 while resting after misses.
  int next_length() {
    if (rest_ == 0) return length_;
    --rest_;
    return 0;
  }

  void record(int drafted, int accepted) {
    if (accepted == drafted) {
      length_ = std::clamp(2 * drafted, length_, kMaxLength);
    } else {
      length_ = std::max(accepted + 1, length_ / 2);
    }
    rest_ = accepted > 0 ? 0 : next_rest_;
    next_rest_ = accepted > 0 ? next_rest_ / 2 : std::min(2 * next_rest_ + 1, kMaxRest);
  }

 private:
  static constexpr int kMaxLength = 64;
  static constexpr int kMaxRest = 31;

  int length_ = 2;
  int rest_ = 0;
  int next_rest_ = 0;
};

}  // namespace sluice::engine
