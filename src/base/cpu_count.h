// How many threads are worth running.
#pragma once

#include <filesystem>

namespace sluice {

// The physical cores that the affinity mask allows, held to the CPU quota of the process's cgroup and those
// above it. `root` is where /proc and /sys are found.
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace sluice
