// Attention over a KV block of f16 or fp8.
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
__attribute__((noinline)) void attend_float_rows(const AttentionTile& tile, int block, int first_query,
                                                 float* softmaxes, Prefetcher& prefetcher) {
  const int first = greater(first_visible(tile, first_query, block), 0);
  const int end = lesser(end_visible(tile, first_query + kRows - 1, block), kBlockTokens);
  if (first >= end) return;

  alignas(Floats) float scores[kRows][kBlockTokens];
  const float* queries[kRows];
  const float* weights[kRows];
  for (int r = 0; r < kRows; ++r) {
    queries[r] = tile.queries + (first_query + r) * tile.padded_dim;
    weights[r] = scores[r];
  }

  constexpr int kWidest = widest_tile(kRows);
  constexpr size_t kKeyLine = kBlockTokens * Source::kBytes;
  const uint8_t* keys = tile.head + tile.block_table[block] * tile.block_bytes;
  multiply_lines<Source, false, kRows, (kWidest < kBlockVectors ? kWidest : kBlockVectors)>(
      queries, {keys, kKeyLine, kStreams * kKeyLine}, 0, tile.padded_dim, kBlockVectors, scores[0],
      kBlockTokens, prefetcher);

  const size_t stride = tile.padded_dim + kSoftmaxExtra;
  softmaxes += first_query * stride;
  for (int r = 0; r < kRows; ++r)
    update_softmax(scores[r], first_visible(tile, first_query + r, block),
                   end_visible(tile, first_query + r, block), tile.padded_dim, softmaxes + r * stride);

  const size_t value_line = tile.padded_dim * Source::kBytes;
  const Lines values{keys + tile.padded_dim * kKeyLine, value_line, kStreams * value_line};
  multiply_lines<Source, true, kRows, kWidest>(weights, values, first / kStreams * kStreams,
                                               whole_rounds(end), tile.padded_dim / kLanes, softmaxes, stride,
                                               prefetcher);
}

template <typename Source>
void attend_float_block(const AttentionTile& tile, int block, float* softmaxes, Prefetcher prefetcher) {
  for_each_tile<kQueryRows>(tile.count, [&](int first_query, auto rows) SLUICE_LAMBDA {
    attend_float_rows<Source, decltype(rows)::value>(tile, block, first_query, softmaxes, prefetcher);
  });
}

}  // namespace sluice::cpu::SLUICE_ISA
