// Runs a model on its devices.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/parallelism.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::cuda {

struct RunnerOptions {
  std::vector<DevicePtr> devices;
  Precision precision;
  std::shared_ptr<ThreadPool> pool;
  std::function<void(const Kernel&)> on_launch;  // may be empty; it is not called when a graph is replayed
  bool survives_faults = false;  // a kernel's fault is then thrown, and does not end the process
  Parallelism parallelism;
};

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               const RunnerOptions& options);

}  // namespace sluice::cuda
