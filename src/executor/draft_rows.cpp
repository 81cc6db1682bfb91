#include "executor/draft_rows.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace sluice {
namespace {

void require_up_to(const char* what, int value, int most) {
  if (value >= 0 && value <= most) return;
  throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is not from 0 to " +
                          std::to_string(most));
}

}  // namespace

void DraftRows::assign(const StepInput& input, int max_rows) {
  drafts_ = {};
  counts_.clear();
  for (const StepSequence& sequence : input.sequences) {
    const int count = sequence.draft_rows;
    counts_.push_back(count);
    if (count == 0) continue;
    require_up_to("draft row count", count, std::min(sequence.rows - 1, max_rows - size()));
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
    require_up_to("accepted row count", accepted[index], counts_[index]);
    if (counts_[index] > 0) (draft++)->draft_rows = counts_[index] - accepted[index];
  }
  counts_.clear();
  return std::exchange(drafts_, {});
}

}  // namespace sluice
