// The machine's cores and NUMA nodes, from hwloc.
#pragma once

#include <vector>

namespace sluice {

struct Core {
  std::vector<int> cpus;  // its hardware threads, by the system's numbers
  int node = 0;
  bool is_slow = false;  // an efficiency core
};

struct Topology {
  std::vector<Core> cores;  // those that share a cache or a node are neighbours
  // The machine has several nodes, and the process has no memory policy of its own, as from numactl.
  bool can_place_memory = false;
};

// What the calling thread's affinity mask allows. hwloc's HWLOC_SYNTHETIC or HWLOC_XMLFILE describes another
// machine instead. Throws std::runtime_error.
Topology read_topology();

}  // namespace sluice
