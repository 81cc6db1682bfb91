// Guesses at the next tokens. A guess is only ever compared with what the model samples.
#pragma once

#include <memory>
#include <span>

#include "engine/options.h"
#include "engine/sequence.h"

namespace sluice::engine {

class Drafter {
 public:
  virtual ~Drafter() = default;

  // Sees every run of a step before it is computed, and gives each a draft of up to its `draft_room`.
  virtual void propose(std::span<Run> runs) = 0;
  // The sequence has finished. Without `remember`, it failed, and nothing of it may stay cached.
  virtual void forget(const Sequence& /*sequence*/, bool /*remember*/) {}
};

// Proposes what followed the last few tokens where they occurred before.
std::unique_ptr<Drafter> make_ngram_drafter(const SpeculationOptions& options);

// Proposes what a smaller model with the same tokenizer samples. `vocab_size` is the larger model's.
std::unique_ptr<Drafter> make_model_drafter(Program& program, int vocab_size, bool prefix_caching);

}  // namespace sluice::engine
