// A graph compiled for the CPU.
#pragma once

#include <memory>

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::cpu {

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               const Precision& precision, const Kernels& kernels,
                                               std::shared_ptr<ThreadPool> pool, WeightCache* weight_cache);

// What that runner would need. It reads no weight.
MemoryProfile profile_model_runner(const Graph& graph, const Limits& limits, const Precision& precision,
                                   const Kernels& kernels, ThreadPool& pool);

}  // namespace sluice::cpu
