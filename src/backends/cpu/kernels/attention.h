// Paged attention, one KV block at a time. A query's arithmetic depends on nothing but its own position, so
// prefill and decode give the same bits: masked positions get a weight of exactly zero, and add nothing,
// since the cache holds only finite values.
#pragma once

#include "backends/cpu/kernels/float_attention.h"
#include "backends/cpu/kernels/int_attention.h"

namespace sluice::cpu::SLUICE_ISA {

// Prefetches a different quarter of each of the next four blocks, which makes four streams. The nearest block
// gets its last quarter.
SLUICE_INLINE Prefetcher prefetcher_after(const AttentionTile& tile, int block) {
  Prefetcher prefetcher{{}, tile_count(tile.count, kQueryRows)};
  const uint8_t* head = tile.head;
  for (int quarter = kStreams - 1; quarter >= 0; --quarter) {
    if (++block == tile.end_block) {
      block = tile.first_block;
      head += tile.head_bytes;
    }
    prefetcher.streams[quarter] =
        head + tile.block_table[block] * tile.block_bytes + quarter * tile.head_bytes / kStreams;
  }
  return prefetcher;
}

inline void paged_attention(const AttentionTile& tile, int first, int end, float* softmaxes) {
  const size_t stride = tile.padded_dim + kSoftmaxExtra;
  __builtin_memset(softmaxes, 0, tile.count * stride * sizeof(float));
  for (int query = 0; query < tile.count; ++query)
    softmaxes[query * stride + tile.padded_dim + kMaxLanes] = kNoScore;
  auto attend_block =
      tile.format == KvFormat::kE4M3 ? attend_float_block<E4M3Source> : attend_float_block<F16Source>;
#ifdef SLUICE_INT16_DOT
  if (tile.format == KvFormat::kInt16) attend_block = attend_int_block;
#endif
  for (int block = first; block < end; ++block)
    attend_block(tile, block, softmaxes, prefetcher_after(tile, block));
}

}  // namespace sluice::cpu::SLUICE_ISA
