// How many tokens to draft for one sequence, adapted to how many were accepted.
#pragma once

#include <algorithm>

namespace sluice::engine {

// A rejected token wastes compute, so the length doubles only after a whole draft is accepted. Drafts with no
// accepted token are followed by an exponential backoff.
class DraftLength {
 public:
  // The length to draft in this step; 0 while backing off.
  int next(int first_length) {
    if (length_ == 0) length_ = std::min(first_length, kMaxLength);
    if (backoff_ == 0) return length_;
    --backoff_;
    return 0;
  }

  void record(int drafted, int accepted) {
    if (accepted == drafted) {
      length_ = std::clamp(2 * drafted, length_, kMaxLength);
    } else {
      length_ = std::max(accepted + 1, length_ / 2);
    }
    backoff_ = accepted > 0 ? 0 : next_backoff_;
    next_backoff_ = accepted > 0 ? next_backoff_ / 2 : std::min(2 * next_backoff_ + 1, kMaxBackoff);
  }

 private:
  static constexpr int kMaxLength = 64;
  static constexpr int kMaxBackoff = 31;

  int length_ = 0;
  int backoff_ = 0;  // in steps
  int next_backoff_ = 0;
};

}  // namespace sluice::engine
