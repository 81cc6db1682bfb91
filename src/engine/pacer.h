// Learns what prefill costs, so that it can be cut to the time that running streams can spare.
#pragma once

#include <array>
#include <span>

namespace sluice::engine {

struct Chunk {
  int position = 0;
  int rows = 0;
};

class Pacer {
 public:
  explicit Pacer(double max_pause_seconds) : max_pause_(max_pause_seconds) {}

  // Seconds of prefill that a step with streams in it may have.
  double allowance() const;
  // Whether the next such step should have none, to learn if decoding itself is why steps run long.
  bool needs_decode_alone() const { return overruns_ >= kOverrunsBeforeChecking; }
  // The expected seconds for one row of prefill at this depth.
  double row_seconds(int position) const;

  void record(double seconds, bool has_streams, std::span<const Chunk> prefill);

 private:
  // Attention makes a row dearer the deeper it is. Each band of depths is twice as deep as the last.
  static constexpr int kBands = 24;
  static constexpr int kOverrunsBeforeChecking = 3;

  double max_pause_;
  double decode_seconds_ = 0;
  int overruns_ = 0;                          // since the last step without prefill
  std::array<double, kBands> row_seconds_{};  // 0 where nothing was measured
};

}  // namespace sluice::engine
