// Where each of a pool's threads runs.
#pragma once

#include <string>
#include <vector>

namespace sluice {

inline constexpr int kAnyNode = -1;

struct ThreadPlace {
  std::vector<int> cpus;  // empty: wherever the system puts it
  int node = kAnyNode;    // the NUMA node that should hold its weights
  int speed = 2;          // its share of each job is in proportion; a slow core has 1

  bool operator==(const ThreadPlace&) const = default;
};

struct ThreadPlacement {
  std::vector<ThreadPlace> threads;  // those of one node are neighbours; the first is the pool's caller
  std::string summary;               // for the log; empty if nothing is bound
  std::vector<std::string> warnings;
};

}  // namespace sluice
