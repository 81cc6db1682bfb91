// Attention, a page at a time. A query's arithmetic depends on nothing but its own position, so prefill and
// decode give the same bits: positions that it may not see get a weight of exactly zero, and add nothing,
// since whatever a page holds is finite.
#pragma once

#include "backends/cpu/kernels/float_tile.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kPageVectors = kPageTokens / kLanes;

// The widest tile of `rows` rows that leaves registers for its operands.
constexpr int widest_tile(int rows) { return rows == 1 ? 8 : rows == 2 ? 2 * kPanelVectors : kPanelVectors; }

// sums[r] (+)= rows[r] times the matrix in `lines`, over `vectors` vectors of columns. Where `sums` is not
// added to, it is overwritten.
template <typename Source, bool kAdd, int kRows, int kVectors>
SLUICE_INLINE void multiply_lines(const float* const (&rows)[kRows], Lines lines, int first, int end,
                                  int vectors, float* out, size_t out_stride, Lookahead& lookahead) {
  for (; vectors >= kVectors; vectors -= kVectors) {
    Floats sums[kRows][kVectors];
    for_each_sum<kRows, kVectors>([&](int r, int v) SLUICE_LAMBDA {
      sums[r][v] = kAdd ? load(out + r * out_stride + v * kLanes) : Floats{};
    });
    accumulate<Source>(sums, rows, lines, first, end, lookahead);
    for_each_sum<kRows, kVectors>(
        [&](int r, int v) SLUICE_LAMBDA { store(out + r * out_stride + v * kLanes, sums[r][v]); });
    lines.first += kVectors * kLanes * Source::kBytes;
    out += kVectors * kLanes;
  }
  if constexpr (kVectors * kLanes > kMaxLanes) {
    multiply_lines<Source, kAdd, kRows, kVectors / 2>(rows, lines, first, end, vectors, out, out_stride,
                                                      lookahead);
  }
}

inline void rescale_softmax(float* softmax, int padded_dim, float new_score) {
  float& score = softmax[padded_dim + kMaxLanes];
  const Floats factor = exp2(splat(score - new_score));
  for (int i = 0; i < padded_dim + kMaxLanes; i += kLanes) store(softmax + i, load(softmax + i) * factor);
  score = new_score;
}

// Turns a page's scores into weights, of which [first, end) may be seen, and counts them in the softmax.
SLUICE_INLINE void weigh(float* scores, int first, int end, int padded_dim, float* softmax) {
  if (first > 0 || end < kPageTokens) {
    for (int i = 0; i < kPageTokens; ++i) scores[i] = i >= first && i < end ? scores[i] : -__builtin_inff();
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

template <typename Source, int kRows>
__attribute__((noinline)) void attend_page(const AttentionTile& tile, int page, int first_query,
                                           float* softmaxes, Lookahead& lookahead) {
  const int* positions = tile.positions + first_query;
  const auto first_seen = [&](int r) {
    return tile.window == 0 ? 0 : positions[r] + 1 - tile.window - page * kPageTokens;
  };
  const auto end_seen = [&](int r) { return positions[r] + 1 - page * kPageTokens; };
  const int first = greater(first_seen(0), 0);
  const int end = lesser(end_seen(kRows - 1), kPageTokens);
  if (first >= end) return;

  alignas(Floats) float scores[kRows][kPageTokens];
  const float* queries[kRows];
  const float* weights[kRows];
  for (int r = 0; r < kRows; ++r) {
    queries[r] = tile.queries + (first_query + r) * tile.padded_dim;
    weights[r] = scores[r];
  }

  constexpr int kWidest = widest_tile(kRows);
  constexpr size_t kKeyLine = kPageTokens * Source::kBytes;
  const uint8_t* keys = tile.head + tile.pages[page] * tile.page_bytes;
  multiply_lines<Source, false, kRows, (kWidest < kPageVectors ? kWidest : kPageVectors)>(
      queries, {keys, kKeyLine, kPlanes * kKeyLine}, 0, tile.padded_dim, kPageVectors, scores[0], kPageTokens,
      lookahead);

  const size_t stride = tile.padded_dim + kSoftmaxExtra;
  softmaxes += first_query * stride;
  for (int r = 0; r < kRows; ++r)
    weigh(scores[r], first_seen(r), end_seen(r), tile.padded_dim, softmaxes + r * stride);

  const size_t value_line = tile.padded_dim * Source::kBytes;
  const Lines values{keys + tile.padded_dim * kKeyLine, value_line, kPlanes * value_line};
  multiply_lines<Source, true, kRows, kWidest>(weights, values, first / kPlanes * kPlanes, whole_rounds(end),
                                               tile.padded_dim / kLanes, softmaxes, stride, lookahead);
}

// Each of the next four pages has one quarter fetched, the nearest its last. That makes four streams.
template <typename Source>
SLUICE_INLINE Lookahead pages_after(const AttentionTile& tile, int page) {
  const size_t head_bytes = size_t{2} * tile.padded_dim * kPageTokens * Source::kBytes;
  Lookahead lookahead{{}, tile_count(tile.count, kFloatRows)};
  const uint8_t* head = tile.head;
  for (int quarter = kPlanes - 1; quarter >= 0; --quarter) {
    if (++page == tile.end_page) {
      page = tile.first_page;
      head += head_bytes;
    }
    lookahead.streams[quarter] = head + tile.pages[page] * tile.page_bytes + quarter * head_bytes / kPlanes;
  }
  return lookahead;
}

template <typename Source>
void attend_pages(const AttentionTile& tile, int first, int end, float* softmaxes) {
  for (int page = first; page < end; ++page) {
    Lookahead lookahead = pages_after<Source>(tile, page);
    for_each_tile<kFloatRows>(tile.count, [&](int first_query, auto rows) SLUICE_LAMBDA {
      attend_page<Source, decltype(rows)::value>(tile, page, first_query, softmaxes, lookahead);
    });
  }
}

inline void attend(const AttentionTile& tile, int first, int end, float* softmaxes) {
  const size_t stride = tile.padded_dim + kSoftmaxExtra;
  __builtin_memset(softmaxes, 0, tile.count * stride * sizeof(float));
  for (int query = 0; query < tile.count; ++query)
    softmaxes[query * stride + tile.padded_dim + kMaxLanes] = kNoScore;
  (tile.fp8 ? attend_pages<E4M3Source> : attend_pages<F16Source>)(tile, first, end, softmaxes);
}

inline void merge_softmax(const float* part, int padded_dim, float* total) {
  const int score_at = padded_dim + kMaxLanes;
  if (part[score_at] > total[score_at]) rescale_softmax(total, padded_dim, part[score_at]);
  const Floats factor = exp2(splat(part[score_at] - total[score_at]));
  for (int i = 0; i < score_at; i += kLanes)
    store(total + i, multiply_add(load(part + i), factor, load(total + i)));
}

}  // namespace sluice::cpu::SLUICE_ISA
