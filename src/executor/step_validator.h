// Checks every index that a runner is given. Kernels check none, so a bad one would be a stray write.
#pragma once

#include <climits>
#include <cstddef>
#include <optional>

#include "executor/model_runner.h"
#include "graph/graph.h"

namespace sluice {

// Throws std::out_of_range, naming `what`, unless the value is from `first` to `last`.
void require_within(const char* what, int64_t value, int64_t first, int64_t last);

// Throws std::out_of_range, naming the field and its value. It keeps no reference to its arguments.
class StepValidator {
 public:
  StepValidator(const Graph& graph, CacheLayout layout, Limits limits);

  void check(const StepInput& input) const;

  // Both return the id. If `bytes` is given and is not the size of one, they throw std::length_error.
  BlockId checked_block(int group, BlockId block, std::optional<size_t> bytes = {}) const;
  StateSlot checked_slot(StateSlot slot, std::optional<size_t> bytes = {}) const;

 private:
  void check_cache(const StepSequence& sequence) const;

  CacheLayout layout_;
  Limits limits_;
  int end_token_ = INT_MAX;  // the row counts of the embedding tables
  int end_position_ = INT_MAX;
  int previous_width_ = 0;  // of op::PreviousRow
};

}  // namespace sluice
