// Runs a graph that reads only given rows, and keeps nothing from one call to the next: a head, or an image
// encoder.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "executor/model_runner.h"
#include "graph/graph.h"

namespace sluice::service {

using Compile = std::function<std::unique_ptr<ModelRunner>(const Graph&, const Limits&)>;

// For one thread at a time.
class GivenRowsProgram {
 public:
  GivenRowsProgram(const Graph& graph, int max_rows, const Compile& compile);

  int width() const { return program_->vocab_size(); }
  // A row of `width()` for each row of `values`.
  std::vector<float> run(std::vector<float> values, int rows);

 private:
  std::vector<BlockId> pages_;
  std::unique_ptr<ModelRunner> program_;
};

}  // namespace sluice::service
