// Drafts with an MTP head, an EAGLE3 head or Gemma 4's assistant.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "engine/spec_decode/drafter.h"

namespace sluice::engine {

// A head's keys and values are in the target's blocks, and the target's own pass writes them. So the head has
// no prefill, and all that is kept here is one row of hidden states for each sequence.
class HeadDrafter final : public Drafter {
 public:
  // `target` must have a draft head. Without `has_cache`, that only reads the target's keys and values.
  HeadDrafter(ModelRunner& target, const Cache& cache, bool has_cache);

  void propose(std::span<ScheduledSequence> batch) override;
  void before_forward(std::span<ScheduledSequence> batch, StepInput& input) override;
  void observe(StepId step, std::span<const ScheduledSequence> batch) override;
  void forget(const Sequence& sequence, bool /*cache_prefix*/) override { kept_.erase(sequence.id); }
  void discard_all() override { kept_.clear(); }

  // The head's latest step.
  StepId last_pass() const { return last_pass_; }

 private:
  using HiddenStates = std::shared_ptr<const std::vector<float>>;

  struct Draft {
    ScheduledSequence* scheduled;
    HiddenStates hidden_states;  // that go with its last token
  };

  HiddenStates previous_hidden_states(const Sequence& sequence) const;
  StepSequence head_row(const Draft& draft, int row) const;
  void extend(std::span<Draft> drafts);

  ModelRunner& target_;
  ModelRunner& head_;
  const Cache& cache_;
  const bool has_cache_;
  // By the position that follows them. A sequence has those after its last step, and those before it, in case
  // that is rolled back.
  std::map<RequestId, std::map<int, HiddenStates>> kept_;
  std::vector<int> last_logits_;  // for each sequence of the step: that of its last known token, or -1
  size_t logit_rows_ = 0;
  StepId last_pass_ = 0;
  bool has_failed_ = false;
};

}  // namespace sluice::engine
