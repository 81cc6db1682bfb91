#include "engine/spec_decode/drafter.h"

#include <stdexcept>

namespace sluice::engine {

void draw_drafts(ModelRunner& runner, StepId step, std::span<ScheduledSequence* const> batch,
                 int vocab_size) {
  std::vector<SampleRow> rows;
  rows.reserve(batch.size());
  for (const ScheduledSequence* scheduled : batch) {
    rows.push_back({.mode = SampleRow::Mode::kDraft,
                    .row = static_cast<int>(rows.size()),
                    .position = scheduled->sequence->length() + static_cast<int>(scheduled->draft.size()),
                    .params = &scheduled->sequence->params,
                    .vocab_size = vocab_size});
  }
  const StepOutput samples = runner.sample(step, rows).get();
  for (size_t i = 0; i < batch.size(); ++i) {
    if (samples[i].error) throw std::runtime_error("the draft model failed: " + *samples[i].error);
    batch[i]->draft.push_back(samples[i].token);
  }
}

}  // namespace sluice::engine
