// Speculative decoding for the engine: gives each step the drafts that pay, and learns from how they did.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/spec_decode/acceptance.h"
#include "engine/spec_decode/draft_plan.h"
#include "engine/spec_decode/drafter.h"
#include "engine/spec_decode/step_cost.h"
#include "engine/spec_decode/suffix_lookup.h"
#include "engine/stats.h"

namespace sluice::engine {

class Speculator {
 public:
  // `runner` and `cache` are the target's. `drafter` may be null. `clock` gives seconds.
  Speculator(const ModelRunner& runner, Cache& cache, const Options& options,
             std::unique_ptr<Drafter> drafter, std::function<double()> clock);

  Drafter* drafter() const { return drafter_.get(); }
  const SpeculationStats& stats() const { return stats_; }

  // Fills in the drafts, and makes room for them in the cache. Call it before the masks are requested.
  void propose(std::span<ScheduledSequence> batch);
  // In place of `propose`, for a batch that was submitted before its last tokens were known, and so has no
  // drafts. Returns whether they would have paid.
  bool would_draft(std::span<const ScheduledSequence> batch);
  // From now on, drafts must also pay for the overlap of steps that they prevent.
  void enable_async() { is_async_ = true; }
  // Call it once the same batch is sampled. `seconds` is the step's time since `propose` returned.
  void record(std::span<const ScheduledSequence> batch, double seconds);
  // The last step's time over what it would have taken without drafts, by estimate.
  double slowdown() const { return slowdown_; }

  // The sequence has ended. Without `succeeded`, nothing of it is kept.
  void forget(const Sequence& sequence, bool succeeded);
  void forget_replies() { lookup_.clear_corpus(); }
  void discard_all();

 private:
  // A decoding sequence in the current step.
  struct Candidate {
    size_t index;  // in the batch
    int position;  // of its first draft token
    LookupDraft lookup;
    int model_tokens = 0;  // the most that the model could draft
    bool is_from_model = false;
  };

  bool copies_state() const { return cache_.spec().has_state() && runner_.max_draft_rows() == 0; }
  int free_rows(std::span<const ScheduledSequence> batch) const;
  void find_candidates(std::span<const ScheduledSequence> batch, int room);
  DraftChances chances(const Candidate& candidate, const Sequence& sequence);
  std::vector<DraftChoice> plan(std::span<const ScheduledSequence> batch, int room);
  void check(ScheduledSequence& scheduled);
  AcceptanceRates& rates_of(const Sequence& sequence);
  void record_acceptance(const Candidate& candidate, const ScheduledSequence& scheduled);
  void record_times(std::span<const ScheduledSequence> batch, double seconds);

  const ModelRunner& runner_;
  Cache& cache_;
  const SpeculationOptions options_;
  const std::unique_ptr<Drafter> drafter_;
  const std::function<double()> clock_;
  SuffixLookup lookup_;
  StepCost step_cost_;
  double pass_cost_;  // of the drafter, in steps without drafts
  AcceptanceRates shared_rates_;
  std::unordered_map<RequestId, AcceptanceRates> rates_;  // these start from the shared ones
  SpeculationStats stats_;
  bool is_async_ = false;

  // Of the current step.
  std::vector<Candidate> candidates_;
  int passes_ = 0;
  double drafter_seconds_ = 0;
  double slowdown_ = 1;
};

}  // namespace sluice::engine
