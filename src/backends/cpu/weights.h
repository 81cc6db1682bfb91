// The packed weights of all of a graph's projections.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "backends/cpu/memory.h"
#include "backends/cpu/packing.h"
#include "base/thread_pool.h"
#include "executor/backend.h"
#include "executor/weight_cache.h"

namespace sluice::cpu {

struct PackedProjection {
  // The outputs that one NUMA node holds, and its threads compute.
  struct Shard {
    PackedMatrix matrix;
    int first_row = 0;
    size_t node = 0;  // in ThreadPool::nodes
  };

  PackedMatrix matrix;  // the layout of the whole, with no data
  InputFormat input;
  std::vector<float> bias;
  MatrixPtr source;  // until it is packed
  std::vector<Shard> shards;
};

class Weights {
 public:
  // Chooses each projection's format and place, and reads no weight. The graph's draft head counts too.
  Weights(const Graph& graph, const Precision& precision, const Kernels& kernels, ThreadPool& pool);

  size_t bytes() const;
  // The most that Kernels::matmul needs for any of them.
  size_t scratch_bytes() const { return scratch_bytes_; }

  // `projection` is part of the graph, so this is for use while that lives. The result lasts as this object
  // does.
  const PackedProjection& of(const Projection& projection) const { return *by_projection_.at(&projection); }

  // Packs them, unless `cache`, which may be null, has them.
  void load(WeightCache* cache);
  // Throws std::runtime_error if they are mapped from a file that has been overwritten.
  void check_unchanged() const;

 private:
  void add(const Graph& graph, const Precision& precision);
  void add(const Projection& projection, int quantization_bits, bool float32);
  void add_shards(PackedProjection& projection);
  void point_to(std::vector<uint8_t*> starts);
  WeightCache::Parts allocate();
  WeightCache::Parts pack();
  std::string layout() const;
  void map(const Tensor& entry);
  void copy(const Tensor& entry);

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::deque<PackedProjection> projections_;
  std::map<const Projection*, const PackedProjection*> by_projection_;
  // A draft head has its target's lm_head, and the target computes the head's keys and values.
  std::map<std::pair<const Matrix*, int>, const PackedProjection*> by_matrix_and_bits_;
  size_t scratch_bytes_ = 0;
  std::vector<size_t> node_bytes_;
  std::vector<Memory> memory_;  // for each node, unless the next is set
  std::shared_ptr<const Storage> mapped_;
  std::jthread prefault_;  // after the mapping, which must outlive it
};

}  // namespace sluice::cpu
