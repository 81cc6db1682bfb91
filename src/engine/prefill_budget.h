// Measures the cost of prefill, so that chunks can be sized to meet the latency target of decoding sequences.
#pragma once

#include <array>
#include <span>

namespace sluice::engine {

struct Chunk {
  int position = 0;
  int rows = 0;
};

class PrefillBudget {
 public:
  explicit PrefillBudget(double max_pause_seconds) : max_pause_(max_pause_seconds) {}

  // Seconds of prefill that a step with decodes in it may have.
  double allowance() const;
  // Whether the next such step should have none, to learn if decoding itself is why steps run long.
  bool needs_decode_alone() const { return overruns_ >= kOverrunsBeforeChecking; }
  // The expected seconds for one row of prefill at this position.
  double row_seconds(int position) const;

  void record(double seconds, bool has_decodes, std::span<const Chunk> prefill);

 private:
  // Attention makes later positions cost more, so costs are kept for bands of positions that double in width.
  static constexpr int kBands = 24;
  static constexpr int kOverrunsBeforeChecking = 3;

  double max_pause_;
  double decode_seconds_ = 0;
  int overruns_ = 0;                          // since the last step without prefill
  std::array<double, kBands> row_seconds_{};  // 0 where nothing was measured
};

}  // namespace sluice::engine
