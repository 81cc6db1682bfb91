// The process's pools of compute threads, placed as the settings ask.
#pragma once

#include <memory>

#include "base/cpu_binding.h"
#include "base/thread_pool.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

CpuBinding cpu_binding(const DeviceConfig& config);

// There is one for each share of the cores, so usually one in all. It is started with the first caller's
// settings, and ends with its last user. Throws ConfigError.
std::shared_ptr<ThreadPool> compute_threads(const DeviceConfig& config);

}  // namespace sluice::llm
