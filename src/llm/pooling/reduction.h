// The arithmetic between a model's hidden states and a client's numbers.
#pragma once

#include <span>
#include <vector>

#include "models/pooling.h"

namespace sluice::llm {

// Takes a sequence's hidden states in order.
class Reducer {
 public:
  explicit Reducer(std::vector<models::Reduction> reductions) : reductions_(std::move(reductions)) {}

  void add(std::span<const float> row);
  std::vector<float> result() const;

 private:
  std::vector<models::Reduction> reductions_;
  std::vector<float> totals_;
  int rows_ = 0;
};

void apply_finish(models::PoolingRules::Finish finish, std::span<float> values);

float cosine(std::span<const float> a, std::span<const float> b);

}  // namespace sluice::llm
