// Runs a graph that reads only input embeddings, and keeps nothing from one call to the next: a pooling head,
// or a vision encoder.
#pragma once

#include <memory>
#include <vector>

#include "executor/backend.h"

namespace sluice::llm {

// For one thread at a time.
class StatelessModel {
 public:
  StatelessModel(const Backend& backend, const Graph& graph, int max_rows);

  // The most memory that one would take. It reads no weight.
  static size_t bytes(const Backend& backend, const Graph& graph, int max_rows);

  int width() const { return runner_->vocab_size(); }
  // A row of `width()` for each row of `values`.
  std::vector<float> run(std::vector<float> values, int rows);

 private:
  std::vector<BlockId> blocks_;
  std::unique_ptr<ModelRunner> runner_;
};

}  // namespace sluice::llm
