// Models that draft for the target model. A draft token is accepted only if the target samples the same one.
#pragma once

#include <memory>
#include <span>

#include "engine/options.h"
#include "engine/sequence.h"

namespace sluice::engine {

// `propose`, `before_forward` and `observe` see the whole batch of every step, whichever source drafts in it.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Whether a sequence may take its first step. If not, a background job is fetching its prefix.
  virtual bool prepare(const Sequence& /*sequence*/) { return true; }
  // Gives each sequence a draft of up to its `max_draft_tokens`, for which the target has blocks.
  virtual void propose(std::span<ScheduledSequence> batch) = 0;
  // May add to the target's input.
  virtual void before_forward(std::span<ScheduledSequence> /*batch*/, StepInput& /*input*/) {}
  // The step is sampled and its drafts are verified, but its positions are not committed yet.
  virtual void observe(StepId /*step*/, std::span<const ScheduledSequence> /*batch*/) {}
  // The sequence has finished. Without `cache_prefix`, it failed, and nothing of it may stay cached.
  virtual void forget(const Sequence& /*sequence*/, bool /*cache_prefix*/) {}
  // As Cache::discard_all.
  virtual void discard_all() {}
  // Null if it has none of its own.
  virtual Cache* cache() { return nullptr; }
};

// Adds a token to each sequence's draft, from the step's logits, which have a row for each. It uses the
// sequence's own random numbers, so two models that agree draw the same token. `vocab_size` is the target's.
void draw_drafts(ModelRunner& runner, StepId step, std::span<ScheduledSequence* const> batch, int vocab_size);

// Proposes what a smaller model with the same tokenizer samples. `vocab_size` is the target model's.
std::unique_ptr<Drafter> make_model_drafter(ModelRunner& runner, int vocab_size, bool prefix_caching,
                                            const CacheStorage& storage);

}  // namespace sluice::engine
