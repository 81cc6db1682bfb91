// Runs a graph on NVIDIA GPUs, with sluice's own kernels.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/devices.h"
#include "backends/cuda/parallelism.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::cuda {

// Divides each model among `devices`. One that cannot be sharded is split by layers instead, and its profile
// says why. The pool packs the weights, and runs the offloaded experts.
//
// With `self_check`, `profile` first compares the kernels that the model needs with the CPU backend, unless
// that has been done for this card, driver and build. A mismatch is thrown as Unsupported, and names the
// kernel.
std::unique_ptr<Backend> make_backend(const Precision& precision, std::shared_ptr<ThreadPool> pool,
                                      const std::vector<DeviceInfo>& devices,
                                      const Parallelism& parallelism = {}, bool self_check = true);

}  // namespace sluice::cuda
