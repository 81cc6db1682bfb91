// No card can be trusted to compute what the kernels were tested to, so each is tried before it serves.
#pragma once

#include <string>

#include "backends/cuda/model_runner.h"

namespace sluice::cuda {

// Changes with the kernels' code.
const std::string& build_id();

// Compares the kernels that the model needs with the CPU backend, on the one device of `options`. What passes
// is noted in the user's cache folder, and is not tried again with that card, driver and build. Throws
// Unsupported.
void check_kernels(const Graph& model, const RunnerOptions& options);

}  // namespace sluice::cuda
