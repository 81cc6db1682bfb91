// Turns a graph into stages.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/stages/stage.h"
#include "backends/cpu/weights.h"

namespace sluice::cpu {

struct Schedule {
  struct Entry {
    RowSpace space;
    std::unique_ptr<Stage> stage;
    bool encodes = false;  // see Graph::end_encoder
  };
  std::vector<Entry> entries;
  const Buffer* logits = nullptr;  // with no padding between its rows
};

// The stages refer to the last three arguments, but not to the graph.
Schedule lower(const Graph& graph, std::array<int, 2> max_rows, const Weights& weights, Workspace& workspace,
               Activations& activations);

}  // namespace sluice::cpu
