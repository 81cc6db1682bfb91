// Which of ggml's devices the flags name.
#pragma once

#include <string>
#include <vector>

#include "backends/ggml/devices.h"
#include "cli/settings.h"

namespace sluice::cli {

// None stands for sluice's own CPU backend. Throws UsageError.
std::vector<ggml::DeviceInfo> choose_devices(const Settings& settings);

// How many devices the parallel sizes ask for.
int parallel_size(const Settings& settings);

// What `sluice devices` prints.
std::string device_table();

}  // namespace sluice::cli
