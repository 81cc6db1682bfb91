// What attention and the indexer share: where a gathered cache's entries lie, and the form of a query.
#pragma once

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

// One sequence's entries in one head of a cache that is gathered.
class EntryTable {
 public:
  EntryTable(const CacheStore& cache, const KvLayerLayout& layer, const StepSequence& sequence, int head)
      : first_(cache.block(layer.group, 0) + layer.offset + head * layer.head_bytes()),
        blocks_(sequence.block_tables[layer.group].data()),
        block_bytes_(cache.layout().groups[layer.group].block_bytes),
        entry_bytes_(layer.entry_bytes()),
        ratio_(layer.shape.compress_ratio) {}

  // An entry lies in the block of the position that writes it, so a block depends on no later token.
  uint8_t* operator[](int entry) const {
    const int position = (entry + 1) * ratio_ - 1;
    return first_ + blocks_[position / kBlockTokens] * block_bytes_ +
           position % kBlockTokens / ratio_ * entry_bytes_;
  }

 private:
  uint8_t* first_;
  const BlockId* blocks_;
  size_t block_bytes_;
  size_t entry_bytes_;
  int ratio_;
};

// The entries that a row can read.
inline int readable_entries(const KvCache& cache, const Row& row) {
  return (row.position + 1) / cache.compress_ratio;
}

// A worker needs this much for GatheredEntries::block.
inline size_t gathered_block_bytes(const KvLayerLayout& layer) { return layer.kv_bytes() + kBlockScaleBytes; }

inline GatheredEntries gathered_entries(const KvLayerLayout& layer, const uint8_t* const* entries,
                                        uint8_t* block) {
  return {entries, layer.element_bytes(), layer.value_at(), layer.scales_at(), block};
}

inline float e4m3_correction(const KvLayerLayout& layer) {
  return layer.format == KvFormat::kE4M3 ? kE4M3Correction : 1;
}

// Writes `query` times `scale` as AttentionTile::queries holds it.
inline void prepare_query(const Kernels& kernels, const KvLayerLayout& layer, const float* query, float scale,
                          float* out) {
  kernels.scale(query, scale * e4m3_correction(layer), layer.shape.head_dim, out);
  std::fill(out + layer.shape.head_dim, out + layer.padded_dim, 0.0F);
  if (layer.is_integer())
    out[layer.padded_dim / 2] = kernels.to_int16(out, layer.padded_dim, Bound::kLength, out);
}

}  // namespace sluice::cpu
