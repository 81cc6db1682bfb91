#include "engine/spec_decode/speculator.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace sluice::engine {
namespace {

// In draft tokens of one kind.
constexpr int kRequestWindow = 48;
constexpr int kSharedWindow = 1024;
constexpr double kMinChance = 0.05;
// The estimates are noisy, and a draft that only breaks even is not worth its risk.
constexpr double kCostMargin = 1.1;
// Prefill is chunked to meet the latency target, which leaves little time for drafts in the same step.
constexpr double kMaxCostBesidePrefill = 1.5;
// The part of a step for which a GPU idles if the host prepares the next one only afterwards. An estimate.
constexpr double kSyncCost = 0.05;

constexpr double kPriorPassCost = 0.1;
constexpr double kPassCostSmoothing = 0.15;
constexpr double kPassCostForgetting = 0.002;  // in each step without a pass

}  // namespace

Speculator::Speculator(const ModelRunner& runner, Cache& cache, const Options& options,
                       std::unique_ptr<Drafter> drafter, std::function<double()> clock)
    : runner_(runner),
      cache_(cache),
      options_(options.speculation),
      drafter_(std::move(drafter)),
      clock_(std::move(clock)),
      lookup_(options_.lookup),
      step_cost_(options.hints.memory_bound_rows),
      pass_cost_(kPriorPassCost),
      shared_rates_(kSharedWindow) {
  stats_.accepted_per_position.resize(
      std::max(options_.lookup.max_tokens, drafter_ ? options_.num_speculative_tokens : 0));
}

void Speculator::propose(std::span<ScheduledSequence> batch) {
  if (!drafter_ && options_.lookup.max_tokens == 0) return;
  const int room = free_rows(batch);
  find_candidates(batch, room);
  const std::vector<DraftChoice> choices = plan(batch, room);
  for (size_t i = 0; i < choices.size(); ++i) {
    if (choices[i].length == 0) continue;
    Candidate& candidate = candidates_[i];
    ScheduledSequence& scheduled = batch[candidate.index];
    const int length =
        cache_.grow(scheduled.sequence->blocks, scheduled.rows + choices[i].length) - scheduled.rows;
    candidate.is_from_model = choices[i].is_from_model;
    if (candidate.is_from_model) {
      scheduled.max_draft_tokens = length;
    } else {
      scheduled.draft.assign(candidate.lookup.tokens.begin(), candidate.lookup.tokens.begin() + length);
    }
  }
  if (drafter_) {
    const double start = clock_();
    drafter_->propose(batch);
    drafter_seconds_ = clock_() - start;
  }
  passes_ = 0;
  for (const Candidate& candidate : candidates_) {
    ScheduledSequence& scheduled = batch[candidate.index];
    if (candidate.is_from_model) passes_ = std::max(passes_, static_cast<int>(scheduled.draft.size()));
    if (!scheduled.draft.empty()) check(scheduled);
  }
}

bool Speculator::would_draft(std::span<const ScheduledSequence> batch) {
  if (options_.lookup.max_tokens == 0) return false;
  const int room = free_rows(batch);
  find_candidates(batch, room);
  return std::ranges::any_of(plan(batch, room), [](const DraftChoice& choice) { return choice.length > 0; });
}

int Speculator::free_rows(std::span<const ScheduledSequence> batch) const {
  int rows = runner_.limits().max_batch_tokens;
  int logits = runner_.limits().max_logit_rows;
  for (const ScheduledSequence& scheduled : batch) {
    rows -= scheduled.rows;
    // A drafter may ask for the last row of a chunk that has no logits.
    logits -= std::max(scheduled.logit_rows(), drafter_ ? 1 : 0);
  }
  const bool is_rolled_back = cache_.spec().has_state() && !copies_state();
  return std::min({rows, logits, is_rolled_back ? runner_.max_draft_rows() : rows});
}

void Speculator::find_candidates(std::span<const ScheduledSequence> batch, int room) {
  candidates_.clear();
  for (size_t index = 0; index < batch.size(); ++index) {
    const Sequence& sequence = *batch[index].sequence;
    if (sequence.outcome || !sequence.is_decoding() || !batch[index].reaches_end()) continue;
    Candidate& candidate = candidates_.emplace_back(Candidate{index, sequence.length()});
    const int most = std::min(sequence.tokens_left() - 1, room);
    // Where a state is copied, the step after a miss computes the accepted tokens again. A second miss would
    // add to those.
    if (most <= 0 || (copies_state() && batch[index].rows > 1)) continue;
    if (options_.lookup.max_tokens > 0) {
      candidate.lookup = lookup_.propose(sequence.id, sequence.cache_salt, sequence.tokens,
                                         std::min(most, options_.lookup.max_tokens));
    }
    if (drafter_) candidate.model_tokens = std::min(most, options_.num_speculative_tokens);
  }
}

DraftChances Speculator::chances(const Candidate& candidate, const Sequence& sequence) {
  const AcceptanceRates& rates = rates_of(sequence);
  const auto along = [&](int count, const auto& kind_at) {
    std::vector<double> all;
    double chance = 1;
    for (int index = 0; index < count; ++index) {
      const DraftKind kind = kind_at(index);
      chance *= rates.rate(kind, shared_rates_.rate(kind, kind.prior()));
      if (chance < kMinChance) break;
      all.push_back(chance);
    }
    return all;
  };
  return {along(static_cast<int>(candidate.lookup.tokens.size()),
                [&](int index) { return DraftKind::of_lookup(candidate.lookup, index); }),
          along(candidate.model_tokens, DraftKind::of_model)};
}

std::vector<DraftChoice> Speculator::plan(std::span<const ScheduledSequence> batch, int room) {
  std::vector<DraftChances> all;
  all.reserve(candidates_.size());
  int rows = 0;
  for (const Candidate& candidate : candidates_) {
    all.push_back(chances(candidate, *batch[candidate.index].sequence));
    rows += batch[candidate.index].rows;
  }
  const double plain = step_cost_.of(rows);
  const double row_factor = kCostMargin * (copies_state() ? 2 : 1);
  const bool has_prefill = candidates_.size() < batch.size();
  return plan_drafts(all, [&](int draft_rows, int passes) {
    const double cost = 1 + row_factor * (step_cost_.of(rows + draft_rows) / plain - 1) +
                        passes * pass_cost_ + (is_async_ && draft_rows > 0 ? kSyncCost : 0);
    const bool fits = draft_rows <= room && (!has_prefill || cost <= kMaxCostBesidePrefill);
    return fits ? cost : std::numeric_limits<double>::infinity();
  });
}

// Cuts the draft where its grammar would, and lets its step be rolled back.
void Speculator::check(ScheduledSequence& scheduled) {
  Sequence& sequence = *scheduled.sequence;
  std::vector<Token>& draft = scheduled.draft;
  if (sequence.guide && !sequence.mask.is_pending())
    guarded(sequence, [&] { draft.resize(sequence.guide->validate(draft)); });
  if (!draft.empty() && copies_state() && !cache_.save_state(sequence.blocks)) draft.clear();
}

void Speculator::record(std::span<const ScheduledSequence> batch, double seconds) {
  if (candidates_.empty()) {
    slowdown_ = 1;
    return step_cost_.interrupt();
  }
  for (const Candidate& candidate : candidates_) {
    const ScheduledSequence& scheduled = batch[candidate.index];
    record_acceptance(candidate, scheduled);
    if (scheduled.draft.empty()) continue;
    ++stats_.drafts;
    stats_.draft_tokens += scheduled.draft.size();
    stats_.accepted_tokens += scheduled.accepted;
    for (int position = 0; position < scheduled.accepted; ++position)
      ++stats_.accepted_per_position[position];
  }
  if (passes_ == 0) {
    shared_rates_.age_model_rates();
    pass_cost_ += kPassCostForgetting * (kPriorPassCost - pass_cost_);
  }
  record_times(batch, seconds);
}

AcceptanceRates& Speculator::rates_of(const Sequence& sequence) {
  return rates_.try_emplace(sequence.id, kRequestWindow).first->second;
}

// A lookup is compared with the new tokens even if it was not verified, so its rates are known for free.
void Speculator::record_acceptance(const Candidate& candidate, const ScheduledSequence& scheduled) {
  const Sequence& sequence = *scheduled.sequence;
  AcceptanceRates& rates = rates_of(sequence);
  const TokenSpan sampled = TokenSpan(sequence.tokens).subspan(candidate.position);
  // If the verification stopped at a right token, a grammar mask was late. That wastes the draft as a miss
  // does.
  const bool was_cut =
      !sequence.outcome && !sequence.paused && scheduled.accepted < std::ssize(scheduled.draft);
  const auto compare = [&](TokenSpan draft, const auto& kind_at) {
    if (was_cut && sampled.empty() && !draft.empty()) rates.record(kind_at(0), false);
    for (int index = 0; index < std::min(std::ssize(draft), std::ssize(sampled)); ++index) {
      const bool is_right = draft[index] == sampled[index];
      rates.record(kind_at(index), is_right && !(was_cut && index == scheduled.accepted));
      shared_rates_.record(kind_at(index), is_right);
      if (!is_right) return;
    }
  };
  compare(candidate.lookup.tokens, [&](int index) { return DraftKind::of_lookup(candidate.lookup, index); });
  if (candidate.is_from_model) {
    compare(scheduled.draft, DraftKind::of_model);
  } else {
    rates.age_model_rates();
  }
}

void Speculator::record_times(std::span<const ScheduledSequence> batch, double seconds) {
  slowdown_ = 1;
  if (candidates_.size() < batch.size() || seconds <= 0) return step_cost_.interrupt();
  int rows = 0;
  int draft_rows = 0;
  for (const ScheduledSequence& scheduled : batch) {
    rows += scheduled.rows;
    draft_rows += static_cast<int>(scheduled.draft.size());
  }
  step_cost_.record(static_cast<int>(batch.size()), rows + draft_rows, seconds);
  const double plain_seconds = seconds * step_cost_.of(rows) / step_cost_.of(rows + draft_rows);
  slowdown_ = (seconds + drafter_seconds_) / plain_seconds;
  if (passes_ == 0) return;
  // A draft model that has rested must catch up first, which says little about its next passes.
  const double measured =
      std::min(drafter_seconds_ / passes_ / plain_seconds, 3 * pass_cost_ + kPriorPassCost);
  pass_cost_ += kPassCostSmoothing * (measured - pass_cost_);
}

void Speculator::forget(const Sequence& sequence, bool succeeded) {
  if (drafter_) drafter_->forget(sequence, succeeded);
  rates_.erase(sequence.id);
  lookup_.forget(sequence.id);
  // Without prefix caching, no request may be the faster for another.
  if (succeeded && options_.lookup.max_tokens > 0 && cache_.prefix_caching())
    lookup_.add_reply(sequence.cache_salt, sequence.tokens, sequence.prompt_length);
}

void Speculator::discard_all() {
  if (drafter_) drafter_->discard_all();
  rates_.clear();
  lookup_.forget_all();
  lookup_.clear_corpus();
}

}  // namespace sluice::engine
