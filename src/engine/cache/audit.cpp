// The cache's self-check, which recounts every reference from scratch.
#include <map>
#include <stdexcept>

#include "engine/cache/cache.h"

namespace sluice::engine {
namespace {

using Counts = std::vector<std::vector<Pool::Entry>>;

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("cache audit: ") + rule);
}

void count_uses(const Lease& lease, const Geometry& geometry, Counts& counts) {
  for (int group = 0; group < geometry.groups(); ++group) {
    const std::vector<PageId>& table = lease.tables[group];
    require(std::ssize(table) >= pages_for(lease.position), "a table is shorter than its sequence");
    for (int page = 0; page < std::ssize(table); ++page) {
      if (table[page] != kNoId) ++counts[group].at(table[page]).uses;
      require(table[page] != kNoId || page < geometry.first_page(group, lease.position),
              "a window has a hole");
    }
  }
  require(geometry.has_state() == (lease.state != kNoId), "a sequence lacks its state");
  for (const StateSlot slot : {lease.state, lease.saved_state}) {
    if (slot != kNoId) ++counts[geometry.state_pool()].at(slot).uses;
  }
}

void check_sharing(const Lease& lease, const Geometry& geometry, const std::vector<Pool>& pools) {
  for (const Node* node : lease.path) {
    for (const Block& block : node->pages) {
      require(lease.tables[block.pool][block.page] == block.id, "a sequence strays from its path");
    }
  }
  for (int group = 0; group < geometry.groups(); ++group) {
    for (const PageId page : std::span(lease.tables[group]).subspan(lease.position / kPageTokens)) {
      require(pools[group][page].uses == 1, "a page that will be written has two users");
    }
  }
  if (lease.state == kNoId) return;
  const Pool::Entry& state = pools[geometry.state_pool()][lease.state];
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

void Cache::audit(const std::vector<const Lease*>& leases) const {
  Counts counts;
  for (const Pool& pool : pools_) counts.emplace_back(pool.high_water());
  std::map<const Node*, int> pins;
  for (const Lease* lease : leases) {
    count_uses(*lease, geometry_, counts);
    check_sharing(*lease, geometry_, pools_);
    ++pins[lease->path.back()];
  }
  for (const Node* node : trie_.nodes()) {
    require(node->pins == pins[node], "pins are miscounted");
    require(node->children.empty() || node->end % kPageTokens == 0, "part of a page has children");
    const bool holds_nothing = node->pages.empty() && node->checkpoint.empty();
    require(!holds_nothing || node->pins > 0 || !node->children.empty(), "an empty leaf lingers");
    for (const Block& block : node->pages) ++counts[block.pool].at(block.id).keeps;
    for (const Block& block : node->checkpoint) ++counts[block.pool].at(block.id).keeps;
  }
  for (int pool = 0; pool < geometry_.pools(); ++pool) check_pool(pools_[pool], counts[pool]);
}

}  // namespace sluice::engine
