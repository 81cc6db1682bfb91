// The draft rows of a runner's last step, for ModelRunner::accept_drafts.
#pragma once

#include <span>
#include <vector>

#include "executor/step_input.h"

namespace sluice {

// A recurrent op keeps its inputs for these rows, one after another in the step's order. Running it on them
// again is far cheaper, in time and in memory, than keeping its state at each position.
class DraftRows {
 public:
  // Throws std::out_of_range if they are more than `max_rows`, or are all the rows of a sequence.
  void assign(const StepInput& input, int max_rows);
  int size() const { return static_cast<int>(drafts_.tokens.size()); }

  // A step of these rows alone, in which the rejected ones are still `draft_rows`. `accepted` has a count for
  // each sequence of the last step. Throws std::out_of_range for a wrong count, and leaves no rows behind.
  StepInput take(std::span<const int> accepted);

 private:
  StepInput drafts_;
  std::vector<int> counts_;  // by sequence of the last step
};

}  // namespace sluice
