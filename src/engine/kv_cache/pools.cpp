#include "engine/kv_cache/pools.h"

namespace sluice::engine {

Pools::Pools(const KvCacheSpec& spec, ModelRunner& runner) : spec_(spec), arena_(spec, runner) {
  discard_all();
}

double Pools::usage() const {
  const auto capacity = static_cast<double>(arena_.capacity_bytes());
  return capacity > 0 ? static_cast<double>(spec_.total_bytes(used_)) / capacity : 0;
}

bool Pools::has_room(std::vector<int> more) const {
  for (int pool = 0; pool < spec_.pools(); ++pool) more[pool] += used_[pool];
  return arena_.fits(more);
}

bool Pools::has_free(int pool) const {
  std::vector<int> counts = held_;
  ++counts[pool];
  return arena_.fits(counts);
}

int Pools::take(int pool) {
  if (free_[pool].empty()) {
    free_[pool].push_back(static_cast<int>(entries_[pool].size()));
    entries_[pool].emplace_back();
  }
  const int id = free_[pool].back();
  arena_.place(pool, id);
  free_[pool].pop_back();
  ++held_[pool];
  use(pool, id);
  return id;
}

void Pools::use(int pool, int id) {
  if (entries_[pool][id].uses++ == 0) ++used_[pool];
}

void Pools::unuse(int pool, int id) {
  if (--entries_[pool][id].uses == 0) --used_[pool];
  free_if_unheld(pool, id);
}

void Pools::unkeep(const BlockRef& ref) {
  --entries_[ref.pool][ref.id].keeps;
  free_if_unheld(ref.pool, ref.id);
}

void Pools::discard_all() {
  arena_.release_all();
  entries_.assign(spec_.pools(), {});
  free_.assign(spec_.pools(), {});
  used_.assign(spec_.pools(), 0);
  held_.assign(spec_.pools(), 0);
}

void Pools::free_if_unheld(int pool, int id) {
  Entry& entry = entries_[pool][id];
  if (entry.uses > 0 || entry.keeps > 0) return;
  ++entry.generation;
  --held_[pool];
  arena_.release(pool, id);
  free_[pool].push_back(id);
}

}  // namespace sluice::engine
