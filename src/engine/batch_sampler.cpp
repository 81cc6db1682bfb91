#include "engine/batch_sampler.h"

#include <algorithm>
#include <stdexcept>

namespace sluice::engine {
namespace {

// A forced token or an accepted draft token saves its request a step, but needs a mask that no forward pass
// overlaps. All requests wait for that mask, so only for this part of a step, within these bounds in seconds.
constexpr double kPatience = 1.0 / 16;
constexpr double kMinPatience = 250e-6;
constexpr double kMaxPatience = 5e-3;

bool can_take_token(const Sequence* sequence) { return !sequence->mask.is_pending() && !sequence->paused; }

}  // namespace

void BatchSampler::request_masks(std::span<const ScheduledSequence> batch) {
  for (const ScheduledSequence& scheduled : batch) {
    Sequence& sequence = *scheduled.sequence;
    if (scheduled.reaches_end() && sequence.tokens_left() > 0)
      guarded(sequence, [&] { masks_.request(sequence.mask); });
  }
}

PendingSamples BatchSampler::request_samples(StepId step, std::span<ScheduledSequence> batch,
                                             double forward_seconds) {
  patience_ =
      std::chrono::duration<double>(std::clamp(kPatience * forward_seconds, kMinPatience, kMaxPatience));
  std::vector<std::pair<ScheduledSequence*, int>> ends;  // each with its last row of logits, before the draft
  for (ScheduledSequence& scheduled : batch) {
    if (scheduled.reaches_end())
      ends.emplace_back(&scheduled, scheduled.first_logit + scheduled.logit_rows() - 1);
  }
  pool(step, batch);
  score_prompts(step, batch);

  std::vector<Sequence*> sequences;
  std::vector<int> rows;
  for (const auto& [scheduled, row] : ends) {
    Sequence& sequence = *scheduled->sequence;
    guarded(sequence, [&] { return sequence.end_prompt(); });
    if (sequence.outcome) continue;
    if (masks_.mark_late(sequence.mask) || sequence.paused) {
      sequence.retained_logits = runner_.retain(step, row);
      late_.push_back(&sequence);
      continue;
    }
    sequences.push_back(&sequence);
    rows.push_back(row);
  }
  return sample(step, sequences, rows);
}

void BatchSampler::append(PendingSamples samples) {
  StepOutput output = samples.output.get();
  for (size_t index = 0; Sequence * sequence : samples.sequences) {
    Sample& sample = output[index++];
    sequence->remove_placeholder();
    guarded(*sequence, [&] { return sequence->append(std::move(sample)); });
  }
}

bool BatchSampler::can_sample_late() const { return std::ranges::any_of(late_, can_take_token); }

std::vector<Sequence*> BatchSampler::sample_late() {
  std::vector<Sequence*> ready;
  std::ranges::copy_if(late_, std::back_inserter(ready), can_take_token);
  for (Sequence* sequence : ready) {
    guarded(*sequence, [&] {
      const SampleRow row = sequence->sample_row(0);
      return sequence->append(std::move(runner_.sample(*sequence->retained_logits, {&row, 1}).get().at(0)));
    });
    forget(*sequence);
  }
  return ready;
}

void BatchSampler::jump_forward(std::vector<Sequence*> sequences) {
  std::erase_if(sequences, [](const Sequence* sequence) { return !sequence->may_jump_forward(); });
  while (!sequences.empty()) {
    wait_briefly_for_masks(sequences);
    std::erase_if(sequences, [](Sequence* sequence) {
      if (sequence->mask.is_pending()) return true;
      std::optional<Token> forced;
      guarded(*sequence, [&] {
        forced = sequence->mask.forced_token();
        return forced ? sequence->append({*forced}) : std::nullopt;
      });
      return !forced || !sequence->may_jump_forward();
    });
  }
}

void BatchSampler::forget(Sequence& sequence) {
  if (sequence.retained_logits) {
    runner_.release(*std::exchange(sequence.retained_logits, std::nullopt));
    std::erase(late_, &sequence);
  }
  masks_.mark_late(sequence.mask);
}

void BatchSampler::pool(StepId step, std::span<const ScheduledSequence> batch) {
  const size_t width = runner_.vocab_size();
  std::span<const float> output;
  for (const ScheduledSequence& scheduled : batch) {
    Sequence& sequence = *scheduled.sequence;
    const int rows = sequence.is_pooling() ? scheduled.logit_rows() : 0;
    if (rows > 0 && output.empty()) output = runner_.read_output(step, kMainOutput);
    for (int row = scheduled.first_logit; row < scheduled.first_logit + rows; ++row)
      guarded(sequence, [&] { return sequence.add_output(output.subspan(row * width, width)); });
  }
}

void BatchSampler::score_prompts(StepId step, std::span<const ScheduledSequence> batch) {
  std::vector<Sequence*> sequences;
  std::vector<SampleRow> rows;
  for (const ScheduledSequence& scheduled : batch) {
    const int count = std::min(scheduled.logit_rows(), scheduled.sequence->unscored_positions());
    for (int offset = 0; offset < count; ++offset) {
      sequences.push_back(scheduled.sequence);
      rows.push_back(scheduled.sequence->score_row(scheduled.first_logit + offset, offset));
    }
  }
  if (rows.empty()) return;
  StepOutput scores = runner_.sample(step, rows).get();
  for (size_t i = 0; i < rows.size(); ++i) {
    guarded(*sequences[i], [&] {
      if (scores[i].error) throw std::runtime_error(*scores[i].error);
      sequences[i]->add_prompt_logprobs(std::move(scores[i].logprobs.value()));
    });
  }
}

// One token for each sequence, all in one call, so that the runner can sample them in parallel.
PendingSamples BatchSampler::sample(StepId step, std::span<Sequence* const> sequences,
                                    std::span<const int> rows) {
  std::vector<Sequence*> sampled;
  std::vector<SampleRow> requests;
  for (size_t i = 0; i < sequences.size(); ++i) {
    guarded(*sequences[i], [&] { requests.push_back(sequences[i]->sample_row(rows[i])); });
    if (!sequences[i]->outcome) sampled.push_back(sequences[i]);
  }
  return {std::move(sampled), runner_.sample(step, requests)};
}

// A row's penalties and mask depend on the token before it, so each draft position is sampled in its own
// round. A drafted sequence is decoding, and so has just one row of logits before its draft's.
void BatchSampler::verify_drafts(StepId step, std::span<ScheduledSequence> batch) {
  std::vector<ScheduledSequence*> active;
  for (ScheduledSequence& scheduled : batch) {
    if (!scheduled.draft.empty() && !scheduled.sequence->retained_logits) active.push_back(&scheduled);
  }
  while (!active.empty()) {
    std::erase_if(active, [](const ScheduledSequence* scheduled) {
      const Sequence& sequence = *scheduled->sequence;
      return sequence.outcome || sequence.paused || scheduled->accepted == std::ssize(scheduled->draft) ||
             sequence.tokens.back() != scheduled->draft[scheduled->accepted];
    });
    std::vector<Sequence*> sequences;
    std::ranges::transform(active, std::back_inserter(sequences), &ScheduledSequence::sequence);
    wait_briefly_for_masks(sequences);
    // The rest of such a draft is dropped, which costs time but changes no token.
    std::erase_if(active,
                  [](const ScheduledSequence* scheduled) { return scheduled->sequence->mask.is_pending(); });

    sequences.clear();
    std::vector<int> rows;
    for (ScheduledSequence* scheduled : active) {
      sequences.push_back(scheduled->sequence);
      rows.push_back(scheduled->first_logit + ++scheduled->accepted);
    }
    if (!sequences.empty()) append(sample(step, sequences, rows));
  }
}

void BatchSampler::wait_briefly_for_masks(std::span<Sequence* const> sequences) {
  std::vector<GrammarMask*> pending;
  for (Sequence* sequence : sequences) {
    guarded(*sequence, [&] { masks_.request(sequence->mask); });
    if (sequence->mask.is_pending()) pending.push_back(&sequence->mask);
  }
  if (!pending.empty()) masks_.wait(pending, patience_);
}

}  // namespace sluice::engine
