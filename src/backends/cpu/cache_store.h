// The memory of the paged KV cache, and of recurrent state.
#pragma once

#include <map>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "executor/backend.h"
#include "graph/graph.h"

namespace sluice::cpu {

// One attention layer's part of a KV block: its heads in turn, each as KvFormat or GatheredEntries describes.
struct KvLayerLayout {
  KvCache shape;
  KvFormat format = KvFormat::kF16;
  int padded_dim = 0;
  int padded_value_dim = 0;
  bool is_gathered = false;
  int group = 0;
  size_t offset = 0;
  size_t scales_offset = 0;

  bool is_integer() const { return format == KvFormat::kInt16 || format == KvFormat::kInt8; }
  size_t element_bytes() const {
    return format == KvFormat::kE4M3 || format == KvFormat::kInt8 ? 1 : format == KvFormat::kF32 ? 4 : 2;
  }
  // Of one head in a block that the attention kernels read.
  size_t key_bytes() const { return element_bytes() * padded_dim * kBlockTokens; }
  size_t kv_bytes() const { return key_bytes() + element_bytes() * padded_value_dim * kBlockTokens; }

  // Of a cache that is gathered.
  size_t value_at() const {
    return shape.values == KvCache::Values::kInKeys ? 0 : element_bytes() * padded_dim;
  }
  size_t scales_at() const {
    return element_bytes() *
           (padded_dim + (shape.values == KvCache::Values::kSeparate ? padded_value_dim : 0));
  }
  size_t entry_bytes() const { return scales_at() + (format == KvFormat::kInt16 ? 4 * sizeof(float) : 0); }

  size_t head_bytes() const {
    return is_gathered ? round_up(entry_bytes() * divide_up(kBlockTokens, shape.compress_ratio), kCacheLine)
                       : kv_bytes();
  }
};

// The length to which a head's keys and values, or a line of its state, are padded.
int padded_length(int length);

class CacheStore {
 public:
  // Lays blocks and slots out, and reserves nothing.
  CacheStore(const Graph& graph, const Precision& precision, const Kernels& kernels);

  // Any thread may read any block, so they are spread over all the nodes.
  void reserve(const Limits& limits, std::span<const ThreadPool::Node> nodes);

  const CacheLayout& layout() const { return layout_; }
  const KvLayerLayout& kv_layout(int cache) const { return kv_layouts_.at(cache); }
  size_t state_offset(int node) const { return state_offsets_.at(node); }

  uint8_t* block(int group, BlockId block) const {
    return memory_.data() + offsets_[group] + block * layout_.groups[group].block_bytes;
  }
  uint8_t* slot(StateSlot slot) const {
    return memory_.data() + offsets_.back() + slot * layout_.state_bytes;
  }

 private:
  CacheLayout layout_{.can_share = true};
  std::vector<KvLayerLayout> kv_layouts_;
  std::map<int, size_t> state_offsets_;
  std::vector<size_t> offsets_;  // of each pool
  Memory memory_;
};

}  // namespace sluice::cpu
