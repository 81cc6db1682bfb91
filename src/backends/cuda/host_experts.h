// The experts that a GPU leaves to the CPU backend.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/kernels/step.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::cuda {

// Layers whose experts are alike become one Experts op, so that they share one runner's activations.
struct HostExpertPlan {
  struct Group {
    op::Experts moe;
    int top_k = 0;
  };
  struct Layer {
    int group = 0;
    int first = 0;  // among the layer's experts
    int count = 0;
    int first_in_group = 0;
    int top_k = 0;
  };

  // A row of input is the layer's own, and from this column the router's result.
  static int choices_column(int width) { return round_up(width, 4); }

  // Takes the last `count` of the experts, and returns the layer's number.
  int add(const op::Experts& moe, int count, int top_k);
  // Of host memory. It reads no weight.
  MemoryProfile profile(int max_rows, const Precision& precision,
                        const std::shared_ptr<ThreadPool>& pool) const;

  std::vector<Group> groups;
  std::vector<Layer> layers;
};

class HostExperts {
 public:
  // Packs the weights.
  HostExperts(HostExpertPlan plan, int max_rows, const Precision& precision,
              const std::shared_ptr<ThreadPool>& pool);

  // Both are f32, in host memory.
  void run(int layer, int rows, const Rows& input, const Rows& output);

 private:
  std::vector<HostExpertPlan::Layer> layers_;
  std::vector<std::unique_ptr<ModelRunner>> runners_;  // by group
  std::shared_ptr<std::vector<float>> inputs_ = std::make_shared<std::vector<float>>();
};

}  // namespace sluice::cuda
