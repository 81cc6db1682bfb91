// Chooses how many compute threads to run, and on which cores. docs/cpu-threads.md has the rules.
#pragma once

#include <climits>
#include <optional>
#include <string>
#include <vector>

#include "base/thread_placement.h"
#include "base/topology.h"

namespace sluice {

// The fields are DeviceConfig's.
struct CpuBinding {
  int threads = 0;
  std::string cpu_bind = "auto";
  std::optional<bool> numa_bind;
  std::vector<int> numa_bind_nodes;
  std::vector<std::string> numa_bind_cpus;
  int rank = 0;
  int ranks = 1;

  // Whether it names CPUs or nodes.
  bool has_lists() const;
  // Throws std::invalid_argument for what is wrong on any machine.
  void check() const;
};

// `quota` is in cores, for all ranks together. Throws std::invalid_argument.
ThreadPlacement place_threads(const Topology& topology, const CpuBinding& binding, int quota = INT_MAX);

}  // namespace sluice
