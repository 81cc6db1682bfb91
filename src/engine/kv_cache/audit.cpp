// The cache's self-check, which recounts every reference from scratch.
#include <map>
#include <stdexcept>

#include "engine/kv_cache/cache.h"

namespace sluice::engine {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("cache audit: ") + rule);
}

void check_tables(const SequenceBlocks& blocks, const KvCacheSpec& spec) {
  for (int group = 0; group < spec.groups(); ++group) {
    const std::vector<int>& table = blocks.tables[group];
    require(std::ssize(table) >= blocks_for(blocks.position), "a table is shorter than its sequence");
    for (const int id : std::span(table).subspan(spec.first_block(group, blocks.position)))
      require(id != kNoId, "a window has a hole");
  }
  require(spec.has_state() == (blocks.state != kNoId), "a sequence lacks its state");
}

void check_sharing(const SequenceBlocks& blocks, const KvCacheSpec& spec, const Pools& pools) {
  for (const Node* node : blocks.path) {
    for (const BlockRef& ref : node->blocks) {
      require(blocks.tables[ref.pool][ref.index] == ref.id, "a sequence's table differs from its trie nodes");
    }
  }
  for (int group = 0; group < spec.groups(); ++group) {
    for (const int id : std::span(blocks.tables[group]).subspan(blocks.position / kBlockTokens)) {
      require(pools[{group, 0, id}].uses == 1, "a block that will be written has two users");
    }
  }
  if (blocks.state == kNoId) return;
  const Pools::Entry& state = pools[{spec.state_pool(), 0, blocks.state}];
  require(state.uses == 1 && state.keeps == 0, "a live state is shared");
}

}  // namespace

void Pools::audit(std::span<const BlockRef> uses, std::span<const BlockRef> keeps) const {
  std::vector<std::vector<Entry>> counts;
  counts.reserve(entries_.size());
  for (const std::vector<Entry>& entries : entries_) counts.emplace_back(entries.size());
  for (const BlockRef& ref : uses) ++counts[ref.pool].at(ref.id).uses;
  for (const BlockRef& ref : keeps) ++counts[ref.pool].at(ref.id).keeps;
  for (int pool = 0; pool < spec_.pools(); ++pool) {
    int used = 0;
    int held = 0;
    for (size_t id = 0; id < entries_[pool].size(); ++id) {
      const Entry& entry = entries_[pool][id];
      require(entry.uses == counts[pool][id].uses, "uses are miscounted");
      require(entry.keeps == counts[pool][id].keeps, "keeps are miscounted");
      used += entry.uses > 0;
      held += entry.uses > 0 || entry.keeps > 0;
    }
    require(used == used_[pool] && held == held_[pool], "a total is wrong");
    require(held + free_[pool].size() == entries_[pool].size(), "an id is lost, or free twice");
  }
  require(arena_.fits(held_), "more is held than there is room for");
  arena_.audit(held_);
}

void Cache::audit(const std::vector<const SequenceBlocks*>& held) const {
  std::vector<BlockRef> uses;
  std::vector<BlockRef> keeps;
  std::map<const Node*, int> pins;
  for (const SequenceBlocks* blocks : held) {
    check_tables(*blocks, spec_);
    check_sharing(*blocks, spec_, pools_);
    const std::vector<BlockRef> refs = held_by(*blocks);
    uses.insert(uses.end(), refs.begin(), refs.end());
    ++pins[blocks->path.back()];
  }
  for (const Node* node : trie_.nodes()) {
    require(node->pins == pins[node], "pins are miscounted");
    require(node->children.empty() || node->end % kBlockTokens == 0, "part of a block has children");
    const bool holds_nothing = node->blocks.empty() && node->snapshot.empty();
    require(!holds_nothing || node->pins > 0 || !node->children.empty(), "an empty leaf lingers");
    keeps.insert(keeps.end(), node->blocks.begin(), node->blocks.end());
    keeps.insert(keeps.end(), node->snapshot.begin(), node->snapshot.end());
  }
  pools_.audit(uses, keeps);
}

}  // namespace sluice::engine
