// Turns a step's logits into tokens: samples them, verifies drafts, and appends the tokens that a grammar
// forces.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <span>
#include <vector>

#include "engine/grammar_mask.h"
#include "engine/sequence.h"
#include "executor/model_runner.h"

namespace sluice::engine {

// The tokens that the runner has been asked for.
struct PendingSamples {
  bool is_ready() const { return output.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

  std::vector<Sequence*> sequences;  // one for each of the output's rows
  std::future<StepOutput> output;
};

// A sequence that ends here gets its `outcome`, and the caller removes it. A failure of one row, guide or
// listener ends that sequence alone. Only a failure of the runner is thrown.
class BatchSampler {
 public:
  // `wake` is called, on another thread, when a late mask is ready.
  BatchSampler(ModelRunner& runner, std::function<void()> wake) : runner_(runner), masks_(std::move(wake)) {}

  // Call before the forward pass, so that grammar masks are computed while it runs.
  void request_masks(std::span<const ScheduledSequence> batch);
  // Asks for each sequence's next token. One whose mask is late, or that is paused, keeps its logits, and is
  // blocked until `sample_late` has used them.
  PendingSamples request_samples(StepId step, std::span<ScheduledSequence> batch, double forward_seconds);
  // Waits for the tokens, and appends them.
  void append(PendingSamples samples);
  // After that, samples exactly as decoding without drafts would: an accepted draft token only makes the next
  // row valid.
  void verify_drafts(StepId step, std::span<ScheduledSequence> batch);
  // Gives a token to each blocked sequence that can now take it, and returns them.
  std::vector<Sequence*> sample_late();
  bool can_sample_late() const;
  // Appends tokens for as long as the grammar allows only one.
  void jump_forward(std::vector<Sequence*> sequences);

  // The sequence has ended. Its guide and listener may be used again once its mask is no longer pending.
  void forget(Sequence& sequence);
  void wait_for_masks() { masks_.wait_for_all(); }

 private:
  void pool(StepId step, std::span<const ScheduledSequence> batch);
  void score_prompts(StepId step, std::span<const ScheduledSequence> batch);
  PendingSamples sample(StepId step, std::span<Sequence* const> sequences, std::span<const int> rows);
  void wait_briefly_for_masks(std::span<Sequence* const> sequences);

  ModelRunner& runner_;
  std::vector<Sequence*> late_;  // those with retained logits
  std::chrono::duration<double> patience_{};
  MaskWorkers masks_;
};

}  // namespace sluice::engine
