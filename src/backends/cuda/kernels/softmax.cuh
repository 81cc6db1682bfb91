// How the splits of a query's softmax are merged. Both attention kernels must do it with these very
// operations.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/device.cuh"

namespace sluice::cuda {

// Scores are in units of log 2. This one is finite, so that the difference of two is never NaN.
constexpr float kNoScore = -1e30F;
// E4M3's bits, moved into an f16, read as this much less.
constexpr float kFp8Factor = 256;

struct SplitWeights {
  float earlier;
  float latest;

  SLUICE_DEVICE float merged(float total, float split) const { return fmaf(total, earlier, split * latest); }
};

struct SoftmaxTotal {
  float highest = kNoScore;
  float sum = 0;

  static SLUICE_DEVICE SoftmaxTotal of_head(const AttentionParams& p, int head) {
    return p.sinks != nullptr ? SoftmaxTotal{p.sinks[head] * kLog2E, 1} : SoftmaxTotal{};
  }

  SLUICE_DEVICE SplitWeights add(float split_highest, float split_sum) {
    const float top = fmaxf(highest, split_highest);
    const SplitWeights weights{fast_exp2(highest - top), fast_exp2(split_highest - top)};
    highest = top;
    sum = weights.merged(sum, split_sum);
    return weights;
  }

  SLUICE_DEVICE float normalizer(const KvLayer& cache) const { return (cache.fp8 ? kFp8Factor : 1) / sum; }
};

}  // namespace sluice::cuda
