// Divides a model into a Program for each of this process's tensor-parallel ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/model_runner.h"
#include "backends/cuda/program.h"

namespace sluice::cuda {

struct Partition {
  // Throws Unsupported. It reads no weight.
  Partition(const Graph& graph, const Limits& limits, const RunnerOptions& options);

  // The index, among the options' devices, of a rank's stage.
  size_t device_of(size_t rank, size_t stage) const { return stage * programs.size() + rank; }

  std::vector<std::unique_ptr<Program>> programs;
  CacheLayout layout;                        // the ranks' parts, one after another
  std::vector<double> layer_fractions;       // by device: what it holds of the layers' weights
  std::optional<std::string> why_unsharded;  // if ranks were asked for, and it is split by layers instead
};

}  // namespace sluice::cuda
