// The packed weights of all of a graph's projections.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "backends/cpu/memory.h"
#include "backends/cpu/packing.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::cpu {

struct PackedProjection {
  PackedMatrix matrix;
  InputFormat input;
  std::vector<float> bias;
  MatrixPtr source;  // until it is packed
};

class Weights {
 public:
  // Chooses each projection's format and place, and reads no weight.
  Weights(const Graph& graph, const Precision& precision, const Kernels& kernels);

  size_t bytes() const { return bytes_; }
  // The most that Kernels::matmul needs for any of them.
  size_t scratch_bytes() const { return scratch_bytes_; }

  // `projection` is part of the graph, so this is for use while that lives. The result lasts as this object
  // does.
  const PackedProjection& of(const Projection& projection) const { return *by_projection_.at(&projection); }

  void pack(ThreadPool& pool);

 private:
  void add(const Projection& projection, int quantization_bits, bool float32);

  const Kernels& kernels_;
  std::deque<PackedProjection> projections_;
  std::map<const Projection*, const PackedProjection*> by_projection_;
  size_t bytes_ = 0;
  size_t scratch_bytes_ = 0;
  Memory memory_;
};

}  // namespace sluice::cpu
