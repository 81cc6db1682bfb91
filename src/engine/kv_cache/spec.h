// Which blocks of which pools a sequence needs in order to resume at a position.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "executor/model_runner.h"

namespace sluice::engine {

inline constexpr int kNoId = -1;

constexpr int blocks_for(int tokens) { return (tokens + kBlockTokens - 1) / kBlockTokens; }

// One block or state slot, and its place in a sequence.
struct BlockRef {
  int pool = 0;
  int index = 0;  // index into the block table; for a state, the block of the last token that it saw
  int id = kNoId;
};

// Pools are numbered as the layout's groups, and the pool of state slots comes last.
class KvCacheSpec {
 public:
  KvCacheSpec(const CacheLayout& layout, int max_context) : has_state_(layout.state_bytes > 0) {
    for (const CacheLayout::KvGroup& group : layout.groups) {
      // A window that never slides is full attention, which needs no snapshot.
      windows_.push_back(group.window >= max_context ? 0 : group.window);
      bytes_.push_back(group.block_bytes);
    }
    bytes_.push_back(layout.state_bytes);
  }

  int groups() const { return static_cast<int>(windows_.size()); }
  int state_pool() const { return groups(); }
  int pools() const { return groups() + 1; }
  bool has_state() const { return has_state_; }
  int window(int group) const { return windows_[group]; }
  bool is_full_attention(int pool) const { return pool != state_pool() && window(pool) == 0; }
  size_t block_bytes(int pool) const { return bytes_[pool]; }

  // Of this many blocks of each pool.
  size_t total_bytes(std::span<const int> counts) const {
    size_t bytes = 0;
    for (int pool = 0; pool < pools(); ++pool) bytes += counts[pool] * bytes_[pool];
    return bytes;
  }

  // Whether full-attention blocks alone are too little to resume from.
  bool needs_snapshots() const {
    return has_state_ || std::ranges::any_of(windows_, [](int window) { return window > 0; });
  }

  // The first block that the token at `position` reads.
  int first_block(int group, int position) const {
    return window(group) == 0 ? 0 : std::max(0, position - window(group) + 1) / kBlockTokens;
  }

  // The most blocks that one token of a sequence of `length` reads.
  int window_blocks(int group, int length) const {
    return window(group) == 0 ? blocks_for(length)
                              : std::min(blocks_for(length), blocks_for(window(group)) + 1);
  }

  // The full-attention blocks of one block, without ids.
  std::vector<BlockRef> full_attention_refs(int index) const {
    std::vector<BlockRef> refs;
    for (int group = 0; group < groups(); ++group) {
      if (window(group) == 0) refs.push_back({group, index});
    }
    return refs;
  }

  // The state and the windows' blocks after `position` tokens, without ids.
  std::vector<BlockRef> snapshot_refs(int position) const {
    std::vector<BlockRef> refs;
    if (has_state_) refs.push_back({state_pool(), blocks_for(position) - 1});
    for (int group = 0; group < groups(); ++group) {
      if (window(group) == 0) continue;
      for (int index = first_block(group, position); index < blocks_for(position); ++index) {
        refs.push_back({group, index});
      }
    }
    return refs;
  }

 private:
  bool has_state_;
  std::vector<int> windows_;
  std::vector<size_t> bytes_;
};

// The runner's operations on a block or a state, by pool and address.
inline bool is_state_pool(const ModelRunner& runner, int pool) {
  return pool == std::ssize(runner.cache_layout().groups);
}
inline void read_block(const ModelRunner& runner, int pool, int address, std::span<std::byte> out) {
  is_state_pool(runner, pool) ? runner.read_state(address, out) : runner.read_block(pool, address, out);
}
inline void write_block(ModelRunner& runner, int pool, int address, std::span<const std::byte> in) {
  is_state_pool(runner, pool) ? runner.write_state(address, in) : runner.write_block(pool, address, in);
}
inline void copy_block(ModelRunner& runner, int pool, int from, int to) {
  is_state_pool(runner, pool) ? runner.copy_state(from, to) : runner.copy_block(pool, from, to);
}

}  // namespace sluice::engine
