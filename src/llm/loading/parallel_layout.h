// From the parallel sizes that were asked for, to ranks and stages on the GPUs that there are.
#pragma once

#include <vector>

#include "backends/cuda/devices.h"
#include "backends/cuda/parallelism.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// For one process with that many GPUs.
cuda::Parallelism parallelism_of(const EngineArgs& args, size_t gpus);

// Under mpirun: this process's GPUs, or none if the ranks run on CPUs. Throws ConfigError.
std::vector<cuda::DeviceInfo> process_gpus(const EngineArgs& args);

}  // namespace sluice::llm
