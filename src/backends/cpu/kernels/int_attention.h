// Attention over a KV block of 16-bit integers, whose dot product does twice the work of a float's
// multiply-add; or of 8-bit ones, which are widened to those as they are read.
//
// The scales prevent overflow. The L2 norms of a query and a key are each below 2^15.5, which bounds their
// product. A value's largest element is 2^15, and so is the total of a query's weights within a block.
#pragma once

#include "backends/cpu/kernels/softmax.h"

namespace sluice::cpu::SLUICE_ISA {

#ifdef SLUICE_INT16_DOT
inline constexpr float kLargestInt16 = 32767;
inline constexpr float kLongest = 46000;  // leaves room for rounding
inline constexpr float kLeastBound = 1e-30F;

struct Int16Source {
  static constexpr int kBytes = 2;
  static SLUICE_INLINE Words vector(const uint8_t* line, int index) {
    return read<Words>(line + index * sizeof(Words));
  }
};

struct Int8Source {
  static constexpr int kBytes = 1;
  static SLUICE_INLINE Words vector(const uint8_t* line, int index) {
    using Bytes = int8_t __attribute__((vector_size(sizeof(Shorts) / 2)));
    return as<Words>(__builtin_convertvector(read<Bytes>(line + index * sizeof(Bytes)), Shorts));
  }
};

SLUICE_INLINE Halves round_to_int16(Floats x) {
  return __builtin_convertvector(as<Words>(x + kRounder), Halves);
}

inline float to_int16(const float* x, int count, Bound kind, void* out) {
  Floats squares{};
  Floats largest{};
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    const Floats value = within_f16(load(x + i, lanes));
    squares = multiply_add(value, value, squares);
    largest = greater(largest, greater(value, -value));
  });
  const float length = kind == Bound::kLength ? __builtin_sqrtf(lane_sum(squares)) : 0;
  const float bound = greater(greater(length * (kLargestInt16 / kLongest), lane_max(largest)), kLeastBound);
  const float top = kind == Bound::kByte ? 127 : kLargestInt16;
  const float inverse = top / bound;
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    store(static_cast<int16_t*>(out) + i, round_to_int16(within_f16(load(x + i, lanes)) * inverse), lanes);
  });
  return bound / top;
}

// Calls take(row, vector, sum) with the rows times the matrix in `lines`, over `vectors` vectors of columns.
// A row's word k and line k each hold a pair of terms.
template <typename Source, int kRows, int kVectors, typename Take>
SLUICE_INLINE void multiply_pairs(const float* rows, size_t row_stride, Lines lines, int first, int end,
                                  int done, int vectors, Prefetcher& prefetcher, Take take) {
  constexpr int kIdleSlots = kRows > 4 ? 0 : (kLanes == 16 ? 24 : 12) - 3 * kRows;
  constexpr int kLineBytes = kVectors * kLanes * 2 * Source::kBytes;
  for (; done + kVectors <= vectors; done += kVectors, lines.first += kLineBytes) {
    Words sums[kRows][kVectors] = {};
    for_each_line<kLineBytes, kIdleSlots>(
        lines, first, end, prefetcher, [&](ptrdiff_t k, const uint8_t* stored) SLUICE_LAMBDA {
          Words line[kVectors];
          SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) line[v] = Source::vector(stored, v);
          SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
            const Words inputs = splat_word(rows + r * row_stride + k);
            SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
              sums[r][v] = int16_dot(sums[r][v], line[v], inputs);
              pin(sums[r][v]);
            }
          }
        });
    for_each_sum<kRows, kVectors>([&](int r, int v) SLUICE_LAMBDA {
      take(r, done + v, __builtin_convertvector(as<Ints>(sums[r][v]), Floats));
    });
  }
  if constexpr (kVectors * kLanes > kMaxLanes)
    multiply_pairs<Source, kRows, kVectors / 2>(rows, row_stride, lines, first, end, done, vectors,
                                                prefetcher, take);
}

// Replaces a block's softmax weights with pairs of integers, and returns their scale.
SLUICE_INLINE float round_weights(float* weights, const float* value_scales) {
  Floats scaled[kBlockVectors];
  Floats sum{};
  SLUICE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    sum += scaled[v] = load(weights + v * kLanes) * load(value_scales + v * kLanes);
  }
  const float scale = greater(lane_sum(sum), kLeastBound) * (1 / kLargestInt16);
  const Floats inverse = splat(1 / scale);
  SLUICE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    write(weights + v * kLanes / 2, round_to_int16(scaled[v] * inverse));
  }
  return scale;
}

template <typename Source, int kRows>
SLUICE_INLINE void score_int_rows(const AttentionTile& tile, const KvBlock& block, int first_query,
                                  float* scores, Prefetcher& prefetcher) {
  constexpr int kWidest = widest_tile(kRows);
  constexpr size_t kKeyLine = kBlockTokens * 2 * Source::kBytes;
  const int dim = tile.padded_dim;
  const float* queries = tile.queries + first_query * dim;
  const float* key_scales = block.scales;
  multiply_pairs<Source, kRows, (kWidest < kBlockVectors ? kWidest : kBlockVectors)>(
      queries, dim, {block.keys, kKeyLine, kStreams * kKeyLine}, 0, dim / 2, 0, kBlockVectors, prefetcher,
      [&](int r, int v, Floats sum) SLUICE_LAMBDA {
        store(scores + r * kBlockTokens + v * kLanes,
              sum * load(key_scales + v * kLanes) * queries[r * dim + dim / 2]);
      });
}

template <typename Source, int kRows>
__attribute__((noinline)) void attend_int_rows(const AttentionTile& tile, const KvBlock& block,
                                               int first_query, float* softmaxes, Prefetcher& prefetcher) {
  const int first = greater(first_visible(tile, first_query, block.index), 0);
  const int end = lesser(end_visible(tile, first_query + kRows - 1, block.index), kBlockTokens);
  if (first >= end) return;

  alignas(Floats) float scores[kRows][kBlockTokens];
  score_int_rows<Source, kRows>(tile, block, first_query, scores[0], prefetcher);

  const int dim = tile.padded_value_dim;
  const size_t stride = dim + kSoftmaxExtra;
  softmaxes += first_query * stride;
  update_softmaxes(tile, first_query, block.index, scores, softmaxes);
  float weight_scales[kRows];
  for (int r = 0; r < kRows; ++r) weight_scales[r] = round_weights(scores[r], block.scales + kBlockTokens);

  const uint8_t* values = block.keys + tile.padded_dim * Source::kBytes * kBlockTokens;
  const size_t value_line = dim * 2 * Source::kBytes;
  multiply_pairs<Source, kRows, widest_tile(kRows)>(
      scores[0], kBlockTokens, {values, value_line, kStreams * value_line}, first / 2 / kStreams * kStreams,
      whole_rounds((end + 1) / 2), 0, dim / kLanes, prefetcher, [&](int r, int v, Floats sum) SLUICE_LAMBDA {
        float* total = softmaxes + r * stride + v * kLanes;
        store(total, multiply_add(sum, splat(weight_scales[r]), load(total)));
      });
}

template <typename Source>
void attend_int_block(const AttentionTile& tile, const KvBlock& block, float* softmaxes,
                      Prefetcher prefetcher) {
  for_each_tile<kQueryRows>(tile.count, [&](int first_query, auto rows) SLUICE_LAMBDA {
    attend_int_rows<Source, decltype(rows)::value>(tile, block, first_query, softmaxes, prefetcher);
  });
}

inline void score_int_block(const AttentionTile& tile, const KvBlock& block, float* scores,
                            Prefetcher prefetcher) {
  for_each_tile<kQueryRows>(tile.count, [&](int first_query, auto rows) SLUICE_LAMBDA {
    score_int_rows<Int16Source, decltype(rows)::value>(tile, block, first_query,
                                                       scores + first_query * kBlockTokens, prefetcher);
  });
}
#endif

}  // namespace sluice::cpu::SLUICE_ISA
