// Which GPUs, and which share of the cores, each data-parallel engine has.
#pragma once

#include <string>
#include <vector>

#include "sluice/engine_args.h"

namespace sluice::llm {

struct Placement {
  DeviceConfig device;
  std::string name;  // such as "cuda:2,cuda:3"; placements that differ have different names
  std::vector<std::string> gpus;
};

struct Placements {
  std::vector<Placement> engines;
  std::string note;  // why there are fewer than were asked for; empty if there are not
};

// Whether the settings ask for several engines, now or later.
bool is_data_parallel(const ParallelConfig& config);

// For `size` engines, or as many as this machine has devices for, and at least one. Throws ConfigError.
Placements place_engines(const EngineArgs& args, int size);

}  // namespace sluice::llm
