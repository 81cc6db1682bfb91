// Where each block and state lies in the runner's memory.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/kv_cache/spec.h"

namespace sluice::engine {

// The engine names a block by an id that never changes. The runner knows it by its address, which is its
// index in its pool.
//
// Pools that share a buffer each hold one contiguous region of it. That of the largest blocks starts at the
// bottom, the next at the top, and any others float between them. A region grows into the gap beside it.
// Where there is none, its neighbour moves the blocks at its edge into its own holes, so memory never
// fragments.
class Arena {
 public:
  Arena(const KvCacheSpec& spec, ModelRunner& runner);

  // The smallest shared buffer that holds this many blocks of each pool.
  static size_t buffer_bytes(const KvCacheSpec& spec, std::span<const int> counts);

  bool is_shared() const { return is_shared_; }
  size_t capacity_bytes() const { return capacity_bytes_; }
  // Whether this many blocks of each pool can have addresses at once.
  bool fits(std::span<const int> counts) const;

  // Gives the id an address, which may change those of other pools' ids. It must fit.
  void place(int pool, int id);
  void release(int pool, int id);
  void release_all();
  int address(int pool, int id) const { return regions_[pool].addresses[id]; }

  // Throws std::logic_error if two regions overlap or an address is lost. `counts` are the placed ids.
  void audit(std::span<const int> counts) const;

 private:
  struct Region {
    int64_t bytes = 0;  // of one block
    int limit = 0;      // of addresses
    int first = 0;
    int end = 0;
    std::set<int> holes;
    std::unordered_map<int, int> ids;  // by address
    std::vector<int> addresses;        // by id
    // The bytes that it has ever covered lie between these.
    int64_t lowest = std::numeric_limits<int64_t>::max();
    int64_t highest = 0;
  };

  int neighbour(int pool, int direction) const;
  bool extend(int pool, int direction);
  void shrink(int pool, int direction);
  void zero_if_reused(int pool, int address);
  int take_hole(int pool);

  const KvCacheSpec& spec_;
  ModelRunner& runner_;
  const bool is_shared_;
  std::vector<int> order_;       // of the pools in a shared buffer, from the bottom
  std::vector<Region> regions_;  // by pool
  size_t capacity_bytes_ = 0;
  std::vector<std::byte> zeros_;
};

}  // namespace sluice::engine
