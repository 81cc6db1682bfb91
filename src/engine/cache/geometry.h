// Which parts of which pools a sequence needs in order to go on from a position.
#pragma once

#include <algorithm>
#include <vector>

#include "graph/program.h"

namespace sluice::engine {

inline constexpr int kNoId = -1;

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// One page or state slot, and its place in a sequence.
struct Block {
  int pool = 0;
  int page = 0;  // index into the page table; for a state, the page of the last token that it saw
  int id = kNoId;
};

// Pools are numbered as the layout's groups, and the pool of state slots comes last.
class Geometry {
 public:
  Geometry(const CacheLayout& layout, int max_context) : has_state_(layout.state_bytes > 0) {
    for (const CacheLayout::PageGroup& group : layout.groups) {
      // A window that never slides is full attention, which resumes anywhere.
      windows_.push_back(group.window >= max_context ? 0 : group.window);
      bytes_.push_back(group.page_bytes);
    }
    bytes_.push_back(layout.state_bytes);
  }

  int groups() const { return static_cast<int>(windows_.size()); }
  int state_pool() const { return groups(); }
  int pools() const { return groups() + 1; }
  bool has_state() const { return has_state_; }
  int window(int group) const { return windows_[group]; }
  size_t block_bytes(int pool) const { return bytes_[pool]; }

  // Whether full-attention pages alone are too little to resume from.
  bool needs_checkpoints() const {
    return has_state_ || std::ranges::any_of(windows_, [](int window) { return window > 0; });
  }

  // The first page that the token at `position` reads.
  int first_page(int group, int position) const {
    return window(group) == 0 ? 0 : std::max(0, position - window(group) + 1) / kPageTokens;
  }

  // The most pages that one token of a sequence of `length` reads.
  int span(int group, int length) const {
    return window(group) == 0 ? pages_for(length) : std::min(pages_for(length), pages_for(window(group)) + 1);
  }

  // The full-attention blocks of one page, without ids.
  std::vector<Block> page_blocks(int page) const {
    std::vector<Block> blocks;
    for (int group = 0; group < groups(); ++group) {
      if (window(group) == 0) blocks.push_back({group, page});
    }
    return blocks;
  }

  // The state and the windows' pages after `position` tokens, without ids.
  std::vector<Block> checkpoint_blocks(int position) const {
    std::vector<Block> blocks;
    if (has_state_) blocks.push_back({state_pool(), pages_for(position) - 1});
    for (int group = 0; group < groups(); ++group) {
      if (window(group) == 0) continue;
      for (int page = first_page(group, position); page < pages_for(position); ++page) {
        blocks.push_back({group, page});
      }
    }
    return blocks;
  }

 private:
  bool has_state_;
  std::vector<int> windows_;
  std::vector<size_t> bytes_;
};

}  // namespace sluice::engine
