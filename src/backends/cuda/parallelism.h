// How the CUDA backend divides a model among its GPUs, other processes and the CPU.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace sluice::cuda {

// The processes that share a model, each with as many ranks. They all make the same calls of their backends
// and runners, and only the first has the logits.
struct Processes {
  int index = 0;
  int count = 1;
  std::function<void(std::span<float>)> all_reduce;  // of host memory
  double timeout_seconds = 0;                        // a step that takes longer ends the process
};

struct Parallelism {
  // This process's ranks. It divides the number of GPUs: GPU `i` has rank `i % ranks` of stage `i / ranks`.
  int ranks = 1;
  // A tied embedding table is stored on the first stage too, so that no stage waits for a later one.
  bool prefers_pipelining = false;
  bool expert_parallel = false;
  size_t offload_bytes = 0;  // of each GPU's experts, which run on the CPU instead
  Processes processes;
};

}  // namespace sluice::cuda
