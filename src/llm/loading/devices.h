// Which of ggml's devices the settings name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/ggml/devices.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// None stands for sluice's own CPU backend. Throws ConfigError.
std::vector<ggml::DeviceInfo> choose_devices(const EngineArgs& args);

// Those of `all` that the device "auto" may take.
std::vector<ggml::DeviceInfo> default_gpus(std::vector<ggml::DeviceInfo> all);

// How many devices the parallel sizes ask for.
int world_size(const ParallelConfig& config);

// In lower case, with no colons or spaces: vLLM writes CUDA0 as cuda:0.
std::string normalized_name(std::string_view device);

}  // namespace sluice::llm
