// The blocks of every KV cache group, and the recurrent states, with their reference counts.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/kv_cache/arena.h"

namespace sluice::engine {

// An id has two reference counts: sequences *use* it, and the prefix trie *keeps* it. If only kept, it is
// evictable.
class Pools {
 public:
  struct Entry {
    int uses = 0;
    int keeps = 0;
    uint64_t generation = 0;  // changes whenever the id is freed
  };

  Pools(const KvCacheSpec& spec, ModelRunner& runner);

  // Whether evicting from one pool makes room in another.
  bool is_shared() const { return arena_.is_shared(); }
  double usage() const;  // the fraction of bytes that sequences use
  // Whether sequences could use this many more ids of each pool, were all that is only kept evicted.
  bool has_room(std::vector<int> more) const;
  // Whether `take` can be called with no eviction.
  bool has_free(int pool) const;

  const Entry& operator[](const BlockRef& ref) const { return entries_[ref.pool][ref.id]; }
  // The runner's name for it, until the next `take`.
  int address(int pool, int id) const { return arena_.address(pool, id); }

  // A free id, with one use.
  int take(int pool);
  void use(int pool, int id);
  void unuse(int pool, int id);
  void keep(const BlockRef& ref) { ++entries_[ref.pool][ref.id].keeps; }
  void unkeep(const BlockRef& ref);
  // Frees every id, whatever its counts.
  void discard_all();

  // Throws std::logic_error unless these are exactly the uses and the keeps.
  void audit(std::span<const BlockRef> uses, std::span<const BlockRef> keeps) const;

 private:
  void free_if_unheld(int pool, int id);

  const KvCacheSpec& spec_;
  Arena arena_;
  // Each is indexed by pool.
  std::vector<std::vector<Entry>> entries_;
  std::vector<std::vector<int>> free_;
  std::vector<int> used_;
  std::vector<int> held_;  // used or kept
};

}  // namespace sluice::engine
