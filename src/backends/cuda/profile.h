// What a model takes of each GPU, and of the host.
#pragma once

#include "backends/cuda/model_runner.h"

namespace sluice::cuda {

// It reads no weight. Throws Unsupported.
MemoryProfile profile_model(const Graph& graph, const Limits& limits, const RunnerOptions& options);

}  // namespace sluice::cuda
