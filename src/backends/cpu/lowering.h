// Turns a graph into stages.
#pragma once

#include <map>
#include <memory>
#include <string>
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
  struct Output {
    const Buffer* buffer = nullptr;
    size_t width = 0;
    std::vector<float> dense;  // its logit rows, copied when they are read
  };
  std::vector<Entry> entries;
  std::map<std::string, Output, std::less<>> outputs;  // the named ones
  const Buffer* logits = nullptr;                      // with no padding between its rows
};

// The stages refer to the last three arguments, but not to the graph.
Schedule lower(const Graph& graph, std::array<int, 2> max_rows, const Weights& weights, Workspace& workspace,
               Activations& activations);

}  // namespace sluice::cpu
