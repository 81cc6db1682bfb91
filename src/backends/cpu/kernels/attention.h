// Paged attention, one KV block at a time. A query's arithmetic depends on nothing but its own position, so
// prefill and decode give the same bits: masked positions get a weight of exactly zero, and add nothing,
// since the cache holds only finite values.
#pragma once

#include "backends/cpu/kernels/float_attention.h"
#include "backends/cpu/kernels/gather.h"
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

SLUICE_INLINE void prefetch_scales_after(const AttentionTile& tile, int block) {
  const bool is_last = block + 1 == tile.end_block;
  const uint8_t* next_scales =
      tile.scales + tile.block_table[is_last ? tile.first_block : block + 1] * tile.block_bytes;
  for (size_t byte = 0; byte < kBlockScaleBytes; byte += 64)
    prefetch(next_scales + (is_last ? kBlockScaleBytes : 0) + byte);
}

// A gathered block is in the cache already.
SLUICE_INLINE Prefetcher idle_prefetcher(const uint8_t* block) { return {{block, block, block, block}, 0}; }

inline void paged_attention(const AttentionTile& tile, int first, int end, float* softmaxes) {
  const size_t stride = tile.padded_value_dim + kSoftmaxExtra;
  __builtin_memset(softmaxes, 0, tile.count * stride * sizeof(float));
  for (int query = 0; query < tile.count; ++query)
    softmaxes[query * stride + tile.padded_value_dim + kMaxLanes] = kNoScore;
  auto attend_block = tile.format == KvFormat::kE4M3  ? attend_float_block<E4M3Source>
                      : tile.format == KvFormat::kF32 ? attend_float_block<F32Source>
                                                      : attend_float_block<F16Source>;
#ifdef SLUICE_INT16_DOT
  if (tile.format == KvFormat::kInt16) attend_block = attend_int_block<Int16Source>;
  if (tile.format == KvFormat::kInt8) attend_block = attend_int_block<Int8Source>;
#endif
  for (int block = first; block < end; ++block) {
    if (tile.gathered.entries == nullptr) {
      if (tile.format == KvFormat::kInt16 || tile.format == KvFormat::kInt8)
        prefetch_scales_after(tile, block);
      const size_t at = tile.block_table[block] * tile.block_bytes;
      attend_block(tile, {block, tile.head + at, reinterpret_cast<const float*>(tile.scales + at)}, softmaxes,
                   prefetcher_after(tile, block));
      continue;
    }
    const uint8_t* const* entries = tile.gathered.entries + (block - first) * kBlockTokens;
    const KvBlock gathered = gather_block(tile, block, entries);
    for (int slot = kBlockTokens; block + 1 < end && slot < 2 * kBlockTokens; ++slot) {
      for (size_t byte = 0; byte < tile.gathered.scales_at; byte += 64) prefetch(entries[slot] + byte);
    }
    attend_block(tile, gathered, softmaxes, idle_prefetcher(gathered.keys));
  }
}

inline void score_keys(const AttentionTile& tile, float* scores) {
  auto score_block = tile.format == KvFormat::kE4M3  ? score_float_block<E4M3Source>
                     : tile.format == KvFormat::kF32 ? score_float_block<F32Source>
                                                     : score_float_block<F16Source>;
#ifdef SLUICE_INT16_DOT
  if (tile.format == KvFormat::kInt16) score_block = score_int_block;
#endif
  const KvBlock gathered = gather_block(tile, 0, tile.gathered.entries);
  score_block(tile, gathered, scores, idle_prefetcher(gathered.keys));
}

}  // namespace sluice::cpu::SLUICE_ISA
