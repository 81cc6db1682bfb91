// Runs graphs on whichever libcuda.so.1 is found: the emulator under ctest, or a real card's.
#pragma once

#include "backend/harness.h"
#include "backends/cuda/backend.h"

namespace sluice::test {

inline constexpr int kVocabulary = 50;

class OnCuda : public WithRandomWeights {
 protected:
  std::unique_ptr<Backend> backend() const {
    std::vector<cuda::DeviceInfo> devices = cuda::devices();
    // One card can stand for two.
    devices.resize(device_count_, devices.back());
    return cuda::make_backend(precision_, std::make_shared<ThreadPool>(1), devices, parallelism_, false);
  }

  Harness harness(std::vector<std::vector<Token>> sequences) const {
    return {[&](Limits limits) {
              const std::unique_ptr<Backend> chosen = backend();
              limits.blocks.resize(chosen->profile(graph_, limits).layout.groups.size(),
                                   limits.blocks.front());
              return chosen->compile(graph_, limits);
            },
            std::move(sequences)};
  }

  Value input(int width, float deviation = 1) {
    const Value normal = WithRandomWeights::input(graph_, kVocabulary, width);
    return deviation == 1 ? normal : graph_.add(op::Scale{deviation}, {normal});
  }

  Projection projection(int outputs, int inputs, const Encoding& encoding = {}) {
    return {weights(outputs, inputs, encoding), normal(outputs)};
  }

  // Of the graph's last node from the interpreter's, over a random sequence run in chunks. It starts a new
  // graph.
  double error(int length = 11, int chunk_rows = 5) {
    const std::vector<Token> sequence = tokens(length, kVocabulary);
    const double difference = largest_difference(harness({sequence}).run(0, chunk_rows),
                                                 interpret(graph_, sequence, precision_.fp8_cache));
    graph_ = {};
    return difference;
  }

  Graph graph_;
  Precision precision_{.float32 = true};
  size_t device_count_ = 1;
  cuda::Parallelism parallelism_;
};

}  // namespace sluice::test
