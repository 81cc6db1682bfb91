// A graph compiled for the CPU.
#pragma once

#include <memory>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels.h"

namespace sluice::cpu {

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               const Options& options, const Kernels& kernels);

}  // namespace sluice::cpu
