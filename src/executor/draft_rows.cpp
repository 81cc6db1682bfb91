#include "executor/draft_rows.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "executor/step_validator.h"

namespace sluice {

void DraftRows::assign(const StepInput& input, int max_rows) {
  drafts_ = {};
  counts_.clear();
  for (const StepSequence& sequence : input.sequences) {
    const int count = sequence.draft_rows;
    counts_.push_back(count);
    if (count == 0) continue;
    require_within("draft row count", count, 0, std::min(sequence.rows - 1, max_rows - size()));
    StepSequence& draft = drafts_.sequences.emplace_back(sequence);
    draft.first_row = size();
    draft.position += sequence.rows - count;
    draft.rows = count;
    const auto end = input.tokens.begin() + sequence.first_row + sequence.rows;
    drafts_.tokens.insert(drafts_.tokens.end(), end - count, end);
  }
}

StepInput DraftRows::take(std::span<const int> accepted) {
  if (accepted.size() != counts_.size())
    throw std::out_of_range("the last step has drafts for " + std::to_string(counts_.size()) +
                            " sequences, not " + std::to_string(accepted.size()));
  auto draft = drafts_.sequences.begin();
  for (size_t index = 0; index < counts_.size(); ++index) {
    require_within("accepted row count", accepted[index], 0, counts_[index]);
    if (counts_[index] > 0) (draft++)->draft_rows = counts_[index] - accepted[index];
  }
  counts_.clear();
  return std::exchange(drafts_, {});
}

}  // namespace sluice
