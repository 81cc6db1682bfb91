// The part of attention that all KV formats share: masking, and the online softmax.
#pragma once

#include "backends/cpu/kernels/float_tile.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kBlockVectors = kBlockTokens / kLanes;

// The widest tile of `rows` rows that leaves registers for its operands.
constexpr int widest_tile(int rows) { return rows == 1 ? 8 : rows == 2 ? 2 * kQueryVectors : kQueryVectors; }

// One head's part of a KV block.
struct KvBlock {
  int index;  // among the sequence's
  const uint8_t* keys;
  const float* scales;
};

// A query attends to the slots of a block from first_visible to end_visible, either of which may lie outside
// it.
SLUICE_INLINE int first_visible(const AttentionTile& tile, int query, int block) {
  return tile.firsts[query] - block * kBlockTokens;
}

SLUICE_INLINE int end_visible(const AttentionTile& tile, int query, int block) {
  return tile.lasts[query] + 1 - block * kBlockTokens;
}

inline void rescale_softmax(float* softmax, int padded_dim, float new_score) {
  float& score = softmax[padded_dim + kMaxLanes];
  const Floats factor = exp2(splat(score - new_score));
  for (int i = 0; i < padded_dim + kMaxLanes; i += kLanes) store(softmax + i, load(softmax + i) * factor);
  score = new_score;
}

// Turns a block's scores into weights, masking all but [first, end), and adds them to the online softmax.
SLUICE_INLINE void update_softmax(float* scores, int first, int end, int padded_dim, float* softmax) {
  if (first > 0 || end < kBlockTokens) {
    for (int i = 0; i < kBlockTokens; ++i) scores[i] = i >= first && i < end ? scores[i] : -__builtin_inff();
  }
  Floats highest = load(scores);
  SLUICE_UNROLL for (int v = 1; v < kBlockVectors; ++v) highest = greater(highest, load(scores + v * kLanes));
  const float& score = softmax[padded_dim + kMaxLanes];
  // Weights may grow to 2^8 before the running maximum is raised, which makes rescaling rare.
  if (any(highest > score + 8)) rescale_softmax(softmax, padded_dim, lane_max(highest));

  const Floats reference = splat(score);
  Floats sum = load(softmax + padded_dim);
  SLUICE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    const Floats weights = exp2(load(scores + v * kLanes) - reference);
    store(scores + v * kLanes, weights);
    sum += weights;
  }
  store(softmax + padded_dim, sum);
}

inline void cap_and_bias(const AttentionTile& tile, int query, int block, float* scores) {
  for (int i = 0; tile.soft_cap != 0 && i < kBlockTokens; i += kLanes)
    store(scores + i, tanh(load(scores + i) * (1 / tile.soft_cap)) * tile.soft_cap);
  if (tile.position_bias == nullptr) return;
  const float* bias = tile.position_bias + tile.bias_rows[query];
  const int distance = block * kBlockTokens - tile.positions[query];
  for (int i = 0; i < kBlockTokens; ++i)
    scores[i] += bias[greater(-tile.bias_distance, lesser(tile.bias_distance, distance + i))];
}

// Turns the scores of some queries into weights. `softmaxes` starts at the first of them.
template <int kRows>
SLUICE_INLINE void update_softmaxes(const AttentionTile& tile, int first_query, int block,
                                    float (&scores)[kRows][kBlockTokens], float* softmaxes) {
  const int dim = tile.padded_value_dim;
  for (int r = 0; r < kRows; ++r) {
    const int query = first_query + r;
    if (tile.soft_cap != 0 || tile.position_bias != nullptr) cap_and_bias(tile, query, block, scores[r]);
    update_softmax(scores[r], first_visible(tile, query, block), end_visible(tile, query, block), dim,
                   softmaxes + r * (dim + kSoftmaxExtra));
  }
}

inline void merge_softmax(const float* part, int padded_dim, float* total) {
  const int score_at = padded_dim + kMaxLanes;
  if (part[score_at] > total[score_at]) rescale_softmax(total, padded_dim, part[score_at]);
  const Floats factor = exp2(splat(part[score_at] - total[score_at]));
  for (int i = 0; i < score_at; i += kLanes)
    store(total + i, multiply_add(load(part + i), factor, load(total + i)));
}

}  // namespace sluice::cpu::SLUICE_ISA
