// Chooses a row's experts. One warp does it.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/rowwise.h"

namespace sluice::cuda {

// Rules out the experts of all but the best groups.
SLUICE_DEVICE void keep_top_groups(const RowOp::Router& op, float* choice, float* group_scores) {
  const int size = op.experts / op.groups;
  for (int group = lane_index(); group < op.groups; group += kWarpSize) {
    float best = -infinity(), second = -infinity();
    for (int i = 0; i < size; ++i) {
      const float score = choice[group * size + i];
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    group_scores[group] = size > 1 ? best + second : best;
  }
  __syncwarp();
  for (int group = lane_index(); group < op.groups; group += kWarpSize) {
    int better = 0;
    for (int other = 0; other < op.groups; ++other)
      better += ranked(group_scores[other], other) > ranked(group_scores[group], group);
    for (int i = 0; i < size && better >= op.top_groups; ++i) choice[group * size + i] = -infinity();
  }
  __syncwarp();
}

SLUICE_DEVICE void route(const RowOp::Router& op, int top_k, const float* logits, const float* given,
                         float* out, float* scratch) {
  using Scoring = RowOp::Router::Scoring;
  const int lane = lane_index();
  const bool is_softmax = op.scoring == Scoring::kSoftmax;
  float highest = -infinity(), total = 0;
  if (is_softmax) {
    for (int i = lane; i < op.experts; i += kWarpSize) highest = fmaxf(highest, logits[i]);
    highest = warp_max(highest);
    for (int i = lane; i < op.experts; i += kWarpSize) total += expf(logits[i] - highest);
    total = warp_sum(total);
  }
  const auto score = [&](int expert) {
    const float logit = logits[expert];
    if (is_softmax) return expf(logit - highest) / total;
    return op.scoring == Scoring::kSigmoid ? 1 / (1 + expf(-logit)) : sqrtf(softplus(logit));
  };

  // Scores rise with their logits, but may round to one number where the logits differ.
  const bool by_logit = op.correction_bias == nullptr && op.groups == 1;
  for (int i = lane; i < op.experts; i += kWarpSize)
    scratch[i] =
        by_logit ? logits[i] : score(i) + (op.correction_bias != nullptr ? op.correction_bias[i] : 0);
  __syncwarp();
  if (op.groups > 1) keep_top_groups(op, scratch, scratch + kMaxRouterExperts);

  uint64_t previous = ~uint64_t{0};
  float chosen_total = 0;
#pragma unroll 1
  for (int rank = 0; rank < top_k; ++rank) {
    uint64_t best = 0;
    for (int i = lane; i < op.experts; i += kWarpSize) {
      if (const uint64_t key = ranked(scratch[i], i); key < previous && key > best) best = key;
    }
    previous = warp_max(best);
    const int number = op.given ? static_cast<int>(given[rank]) : index_of_ranked(previous);
    const int expert = min(max(number, 0), op.experts - 1);
    const float weight = score(expert);
    chosen_total += weight;
    if (lane == rank % kWarpSize) out[rank] = expert, out[top_k + rank] = weight;
  }
  const float divisor = !op.renormalize ? 1 : chosen_total + (is_softmax ? 0 : op.epsilon);
  for (int rank = lane; rank < top_k; rank += kWarpSize) {
    const float scale = op.expert_scales != nullptr ? op.expert_scales[static_cast<int>(out[rank])] : 1;
    out[top_k + rank] = out[top_k + rank] / divisor * scale;
  }
}

}  // namespace sluice::cuda
