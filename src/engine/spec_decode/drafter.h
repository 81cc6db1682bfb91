// Proposers for speculative decoding. A draft token is accepted only if the target model samples the same
// one.
#pragma once

#include <memory>
#include <span>

#include "engine/options.h"
#include "engine/sequence.h"

namespace sluice::engine {

class Drafter {
 public:
  virtual ~Drafter() = default;

  // Whether a sequence may take its first step. If not, a background job is fetching its prefix.
  virtual bool prepare(const Sequence& /*sequence*/) { return true; }
  // Sees the whole batch before the forward pass, and gives each sequence a draft of up to its
  // `max_draft_tokens`.
  virtual void propose(std::span<ScheduledSequence> batch) = 0;
  // The sequence has finished. Without `cache_prefix`, it failed, and nothing of it may stay cached.
  virtual void forget(const Sequence& /*sequence*/, bool /*cache_prefix*/) {}
  // As Cache::discard_all.
  virtual void discard_all() {}
  // Null if it has no model.
  virtual Cache* cache() { return nullptr; }
};

// Prompt lookup: proposes what followed the last n-gram where it occurred before.
std::unique_ptr<Drafter> make_ngram_drafter(const SpeculationOptions& options);

// Proposes what a smaller model with the same tokenizer samples. `vocab_size` is the target model's.
std::unique_ptr<Drafter> make_model_drafter(ModelRunner& runner, int vocab_size, bool prefix_caching,
                                            const CacheStorage& storage);

}  // namespace sluice::engine
