// Makes the backends that run in one process. distributed/mpi/tensor_parallel.h has the one for several.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/ggml/devices.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice {

// Backends are cheap to make. All of a process's backends should share one `pool`.

// sluice's own kernels. `kernels()` is the instruction set: SLUICE_CPU_ISA from the environment, or else the
// best. Throws std::runtime_error if this CPU lacks the one that is named.
std::unique_ptr<Backend> make_cpu_backend(const Precision& precision, std::shared_ptr<ThreadPool> pool);

// The instruction sets that this build has and this CPU runs, best first.
std::vector<std::string> cpu_instruction_sets();

// Splits each model by layers over `devices`, which are from ggml::devices(). The first layers go to the
// first.
std::unique_ptr<Backend> make_ggml_backend(const Precision& precision, std::shared_ptr<ThreadPool> pool,
                                           std::vector<ggml::DeviceInfo> devices);

}  // namespace sluice
