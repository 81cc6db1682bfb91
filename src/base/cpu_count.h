// How many threads are worth running.
#pragma once

#include <filesystem>

namespace sluice {

// The tightest CPU quota of the process's cgroup and those above it, in whole cores, or INT_MAX. `root` is
// where /proc and /sys are found.
int cgroup_quota(const std::filesystem::path& root = "/");

// The physical cores that the affinity mask allows, held to that quota.
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace sluice
