// Which device runs each node.
#pragma once

#include <vector>

#include "backends/ggml/library.h"
#include "graph/graph.h"

namespace sluice::ggml {

// Each device gets consecutive layers, with weights in proportion to its memory. Attention runs where its
// cache is, so only activations ever cross.
struct Placement {
  // Throws std::runtime_error for a name that is no device's.
  Placement(const Graph& graph, const std::vector<std::string>& names);

  std::vector<Device> devices;
  std::vector<int> of_node;
  std::vector<int> of_cache;
};

}  // namespace sluice::ggml
