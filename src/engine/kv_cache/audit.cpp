// The cache's self-check, which recounts every reference from scratch.
#include <map>
#include <stdexcept>

#include "engine/kv_cache/cache.h"

namespace sluice::engine {
namespace {

using Counts = std::vector<std::vector<Pool::Entry>>;

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("cache audit: ") + rule);
}

void count_uses(const SequenceBlocks& blocks, const KvCacheSpec& spec, Counts& counts) {
  for (int group = 0; group < spec.groups(); ++group) {
    const std::vector<BlockId>& table = blocks.tables[group];
    require(std::ssize(table) >= blocks_for(blocks.position), "a table is shorter than its sequence");
    for (int index = 0; index < std::ssize(table); ++index) {
      if (table[index] != kNoId) ++counts[group].at(table[index]).uses;
      require(table[index] != kNoId || index < spec.first_block(group, blocks.position),
              "a window has a hole");
    }
  }
  require(spec.has_state() == (blocks.state != kNoId), "a sequence lacks its state");
  for (const StateSlot slot : {blocks.state, blocks.saved_state}) {
    if (slot != kNoId) ++counts[spec.state_pool()].at(slot).uses;
  }
}

void check_sharing(const SequenceBlocks& blocks, const KvCacheSpec& spec, const std::vector<Pool>& pools) {
  for (const Node* node : blocks.path) {
    for (const BlockRef& ref : node->blocks) {
      require(blocks.tables[ref.pool][ref.index] == ref.id, "a sequence's table differs from its trie nodes");
    }
  }
  for (int group = 0; group < spec.groups(); ++group) {
    for (const BlockId id : std::span(blocks.tables[group]).subspan(blocks.position / kBlockTokens)) {
      require(pools[group][id].uses == 1, "a block that will be written has two users");
    }
  }
  if (blocks.state == kNoId) return;
  const Pool::Entry& state = pools[spec.state_pool()][blocks.state];
  require(state.uses == 1 && state.keeps == 0, "a live state is shared");
}

void check_pool(const Pool& pool, const std::vector<Pool::Entry>& counts) {
  int used = 0;
  int held = 0;
  for (int id = 0; id < pool.high_water(); ++id) {
    require(pool[id].uses == counts[id].uses, "uses are miscounted");
    require(pool[id].keeps == counts[id].keeps, "keeps are miscounted");
    used += pool[id].uses > 0;
    held += pool[id].uses > 0 || pool[id].keeps > 0;
  }
  require(used == pool.in_use(), "the total in use is wrong");
  require(held + pool.free_count() == pool.size(), "an id is lost, or free twice");
}

}  // namespace

void Cache::audit(const std::vector<const SequenceBlocks*>& held) const {
  Counts counts;
  for (const Pool& pool : pools_) counts.emplace_back(pool.high_water());
  std::map<const Node*, int> pins;
  for (const SequenceBlocks* blocks : held) {
    count_uses(*blocks, spec_, counts);
    check_sharing(*blocks, spec_, pools_);
    ++pins[blocks->path.back()];
  }
  for (const Node* node : trie_.nodes()) {
    require(node->pins == pins[node], "pins are miscounted");
    require(node->children.empty() || node->end % kBlockTokens == 0, "part of a block has children");
    const bool holds_nothing = node->blocks.empty() && node->snapshot.empty();
    require(!holds_nothing || node->pins > 0 || !node->children.empty(), "an empty leaf lingers");
    for (const BlockRef& ref : node->blocks) ++counts[ref.pool].at(ref.id).keeps;
    for (const BlockRef& ref : node->snapshot) ++counts[ref.pool].at(ref.id).keeps;
  }
  for (int pool = 0; pool < spec_.pools(); ++pool) check_pool(pools_[pool], counts[pool]);
}

}  // namespace sluice::engine
