// Keys, values and recurrent state, in tensors on the devices of their layers.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/ggml/placement.h"
#include "executor/model_runner.h"

namespace sluice::ggml {

// Pools are numbered as the layout's groups, and the pool of state slots comes last.
class CacheStore {
 public:
  // Each is [heads * head_dim, cells]. Block `i` is the cells from `i * kBlockTokens`.
  struct Kv {
    int pool = 0;
    ggml_tensor* keys = nullptr;
    ggml_tensor* values = nullptr;
  };

  // Takes no memory yet. Pools that `limits` give no size get the least.
  CacheStore(const Graph& graph, const Placement& placement, const Limits& limits, bool int8);

  const CacheLayout& layout() const { return layout_; }
  int state_pool() const { return static_cast<int>(layout_.groups.size()); }
  const std::vector<int>& pool_blocks() const { return pool_blocks_; }
  const Kv& kv(int cache) const { return kv_[cache]; }
  // A convolution has `taps - 1` rows for each slot, and a delta rule one.
  ggml_tensor* state(int node) const { return states_.at(node); }
  // One more than the engine knows of, which stays zero for sequences to start from.
  StateSlot zero_slot() const { return zero_slot_; }

  ggml_context* context(int device) const { return contexts_[device].get(); }
  double largest_fraction(int device) const;

  void allocate();
  // The caller checks the ids and sizes.
  void read(int pool, int id, std::span<std::byte> out) const;
  void write(int pool, int id, std::span<const std::byte> in);
  void copy(int pool, int from, int to);

 private:
  // One tensor's part of every block or slot of a pool.
  struct Part {
    ggml_tensor* tensor;
    int rows;
    int device;

    size_t bytes() const { return rows * tensor->nb[1]; }
  };

  ggml_tensor* add_part(int pool, int device, ggml_type type, int64_t width, int rows, int count);
  size_t block_bytes(int pool) const;

  const Placement& placement_;
  StateSlot zero_slot_;
  CacheLayout layout_;
  std::vector<int> pool_blocks_;
  std::vector<std::vector<Part>> parts_;  // of each pool
  std::vector<Kv> kv_;
  std::map<int, ggml_tensor*> states_;
  std::vector<Owned<ggml_context>> contexts_;
  Owned<ggml_context> views_;
  std::vector<Owned<ggml_backend_buffer>> buffers_;
};

}  // namespace sluice::ggml
