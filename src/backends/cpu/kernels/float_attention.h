// Attention over a KV block of f32, f16 or fp8.
#pragma once

#include "backends/cpu/kernels/softmax.h"

namespace sluice::cpu::SLUICE_ISA {

// sums[r] (+)= rows[r] times the matrix in `lines`, over `vectors` vectors of columns. Where `sums` is not
// added to, it is overwritten.
template <typename Source, bool kAdd, int kRows, int kVectors>
SLUICE_INLINE void multiply_lines(const float* const (&rows)[kRows], Lines lines, int first, int end,
                                  int vectors, float* out, size_t out_stride, Prefetcher& prefetcher) {
  for (; vectors >= kVectors; vectors -= kVectors) {
    Floats sums[kRows][kVectors];
    for_each_sum<kRows, kVectors>([&](int r, int v) SLUICE_LAMBDA {
      sums[r][v] = kAdd ? load(out + r * out_stride + v * kLanes) : Floats{};
    });
    accumulate<Source>(sums, rows, lines, first, end, prefetcher);
    for_each_sum<kRows, kVectors>(
        [&](int r, int v) SLUICE_LAMBDA { store(out + r * out_stride + v * kLanes, sums[r][v]); });
    lines.first += kVectors * kLanes * Source::kBytes;
    out += kVectors * kLanes;
  }
  if constexpr (kVectors * kLanes > kMaxLanes) {
    multiply_lines<Source, kAdd, kRows, kVectors / 2>(rows, lines, first, end, vectors, out, out_stride,
                                                      prefetcher);
  }
}

template <typename Source, int kRows>
SLUICE_INLINE void score_float_rows(const AttentionTile& tile, const KvBlock& block, int first_query,
                                    float* scores, Prefetcher& prefetcher) {
  const float* queries[kRows];
  for (int r = 0; r < kRows; ++r) queries[r] = tile.queries + (first_query + r) * tile.padded_dim;
  constexpr int kWidest = widest_tile(kRows);
  constexpr size_t kKeyLine = kBlockTokens * Source::kBytes;
  multiply_lines<Source, false, kRows, (kWidest < kBlockVectors ? kWidest : kBlockVectors)>(
      queries, {block.keys, kKeyLine, kStreams * kKeyLine}, 0, tile.padded_dim, kBlockVectors, scores,
      kBlockTokens, prefetcher);
}

template <typename Source, int kRows>
__attribute__((noinline)) void attend_float_rows(const AttentionTile& tile, const KvBlock& block,
                                                 int first_query, float* softmaxes, Prefetcher& prefetcher) {
  const int first = greater(first_visible(tile, first_query, block.index), 0);
  const int end = lesser(end_visible(tile, first_query + kRows - 1, block.index), kBlockTokens);
  if (first >= end) return;

  alignas(Floats) float scores[kRows][kBlockTokens];
  score_float_rows<Source, kRows>(tile, block, first_query, scores[0], prefetcher);

  const int dim = tile.padded_value_dim;
  const size_t stride = dim + kSoftmaxExtra;
  softmaxes += first_query * stride;
  update_softmaxes(tile, first_query, block.index, scores, softmaxes);

  const float* weights[kRows];
  for (int r = 0; r < kRows; ++r) weights[r] = scores[r];
  const size_t value_line = dim * Source::kBytes;
  const Lines values{block.keys + tile.padded_dim * kBlockTokens * Source::kBytes, value_line,
                     kStreams * value_line};
  multiply_lines<Source, true, kRows, widest_tile(kRows)>(weights, values, first / kStreams * kStreams,
                                                          whole_rounds(end), dim / kLanes, softmaxes, stride,
                                                          prefetcher);
}

template <typename Source>
void attend_float_block(const AttentionTile& tile, const KvBlock& block, float* softmaxes,
                        Prefetcher prefetcher) {
  for_each_tile<kQueryRows>(tile.count, [&](int first_query, auto rows) SLUICE_LAMBDA {
    attend_float_rows<Source, decltype(rows)::value>(tile, block, first_query, softmaxes, prefetcher);
  });
}

template <typename Source>
void score_float_block(const AttentionTile& tile, const KvBlock& block, float* scores,
                       Prefetcher prefetcher) {
  for_each_tile<kQueryRows>(tile.count, [&](int first_query, auto rows) SLUICE_LAMBDA {
    score_float_rows<Source, decltype(rows)::value>(tile, block, first_query,
                                                    scores + first_query * kBlockTokens, prefetcher);
  });
}

}  // namespace sluice::cpu::SLUICE_ISA
