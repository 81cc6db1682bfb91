// What attention does with a page in any number format: who sees what, and the running softmax.
#pragma once

#include "backends/cpu/kernels/float_tile.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kPageVectors = kBlockTokens / kLanes;

// The widest tile of `rows` rows that leaves registers for its operands.
constexpr int widest_tile(int rows) { return rows == 1 ? 8 : rows == 2 ? 2 * kQueryVectors : kQueryVectors; }

// A query sees the slots of a page from first_seen to end_seen, either of which may lie outside it.
SLUICE_INLINE int first_seen(const AttentionTile& tile, int query, int page) {
  return tile.window == 0 ? 0 : tile.positions[query] + 1 - tile.window - page * kBlockTokens;
}

SLUICE_INLINE int end_seen(const AttentionTile& tile, int query, int page) {
  return tile.positions[query] + 1 - page * kBlockTokens;
}

inline void rescale_softmax(float* softmax, int padded_dim, float new_score) {
  float& score = softmax[padded_dim + kMaxLanes];
  const Floats factor = exp2(splat(score - new_score));
  for (int i = 0; i < padded_dim + kMaxLanes; i += kLanes) store(softmax + i, load(softmax + i) * factor);
  score = new_score;
}

// Turns a page's scores into weights, of which [first, end) may be seen, and counts them in the softmax.
SLUICE_INLINE void weigh(float* scores, int first, int end, int padded_dim, float* softmax) {
  if (first > 0 || end < kBlockTokens) {
    for (int i = 0; i < kBlockTokens; ++i) scores[i] = i >= first && i < end ? scores[i] : -__builtin_inff();
  }
  Floats highest = load(scores);
  SLUICE_UNROLL for (int v = 1; v < kPageVectors; ++v) highest = greater(highest, load(scores + v * kLanes));
  const float& score = softmax[padded_dim + kMaxLanes];
  // Weights may grow to 2^8 before the reference moves, which makes moving it rare.
  if (any(highest > score + 8)) rescale_softmax(softmax, padded_dim, lane_max(highest));

  const Floats reference = splat(score);
  Floats sum = load(softmax + padded_dim);
  SLUICE_UNROLL for (int v = 0; v < kPageVectors; ++v) {
    const Floats weights = exp2(load(scores + v * kLanes) - reference);
    store(scores + v * kLanes, weights);
    sum += weights;
  }
  store(softmax + padded_dim, sum);
}

inline void merge_softmax(const float* part, int padded_dim, float* total) {
  const int score_at = padded_dim + kMaxLanes;
  if (part[score_at] > total[score_at]) rescale_softmax(total, padded_dim, part[score_at]);
  const Floats factor = exp2(splat(part[score_at] - total[score_at]));
  for (int i = 0; i < score_at; i += kLanes)
    store(total + i, multiply_add(load(part + i), factor, load(total + i)));
}

}  // namespace sluice::cpu::SLUICE_ISA
