// Which GPUs the settings name: NVIDIA's for sluice's own kernels, or else ggml's devices.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/devices.h"
#include "backends/ggml/devices.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// None if the settings name other devices, or this machine has none. Throws ConfigError.
std::vector<cuda::DeviceInfo> choose_cuda_devices(const EngineArgs& args);

// None stands for one of sluice's own backends. Throws ConfigError.
std::vector<ggml::DeviceInfo> choose_devices(const EngineArgs& args);

// Those of `all` that the device "auto" may take.
std::vector<ggml::DeviceInfo> default_gpus(std::vector<ggml::DeviceInfo> all);

// How many devices the parallel sizes ask for.
int world_size(const ParallelConfig& config);

// In lower case, with no colons or spaces: vLLM writes CUDA0 as cuda:0.
std::string normalized_name(std::string_view device);

}  // namespace sluice::llm
