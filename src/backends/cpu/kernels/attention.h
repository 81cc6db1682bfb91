// Attention, a page at a time. A query's arithmetic depends on nothing but its own position, so prefill and
// decode give the same bits: positions that it may not see get a weight of exactly zero, and add nothing,
// since whatever a page holds is finite.
#pragma once

#include "backends/cpu/kernels/float_attention.h"
#include "backends/cpu/kernels/int_attention.h"

namespace sluice::cpu::SLUICE_ISA {

// Each of the next four pages has one quarter fetched, the nearest its last. That makes four streams.
SLUICE_INLINE Lookahead pages_after(const AttentionTile& tile, int page) {
  Lookahead lookahead{{}, tile_count(tile.count, kQueryRows)};
  const uint8_t* head = tile.head;
  for (int quarter = kPlanes - 1; quarter >= 0; --quarter) {
    if (++page == tile.end_page) {
      page = tile.first_page;
      head += tile.head_bytes;
    }
    lookahead.streams[quarter] =
        head + tile.pages[page] * tile.block_bytes + quarter * tile.head_bytes / kPlanes;
  }
  return lookahead;
}

inline void attend(const AttentionTile& tile, int first, int end, float* softmaxes) {
  const size_t stride = tile.padded_dim + kSoftmaxExtra;
  __builtin_memset(softmaxes, 0, tile.count * stride * sizeof(float));
  for (int query = 0; query < tile.count; ++query)
    softmaxes[query * stride + tile.padded_dim + kMaxLanes] = kNoScore;
  auto attend_page =
      tile.format == KvFormat::kE4M3 ? attend_float_page<E4M3Source> : attend_float_page<F16Source>;
#ifdef SLUICE_INT16_DOT
  if (tile.format == KvFormat::kInt16) attend_page = attend_int_page;
#endif
  for (int page = first; page < end; ++page) attend_page(tile, page, softmaxes, pages_after(tile, page));
}

}  // namespace sluice::cpu::SLUICE_ISA
