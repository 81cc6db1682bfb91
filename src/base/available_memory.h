// How much memory the process can still take.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace sluice {

// Without swapping, and within the limits of its cgroup and those above it. `root` is where /proc and /sys
// are found.
size_t available_memory(const std::filesystem::path& root = "/");

// For the log: "1.5 GiB".
std::string bytes_text(size_t bytes);

}  // namespace sluice
