#include "engine/stepper.h"

#include <algorithm>
#include <chrono>
#include <exception>

namespace sluice::engine {
namespace {

// Beyond about this many rows a step is bound by arithmetic, and a guess costs as much as a sure token.
constexpr int kCheapRows = 32;

// The first of the run's rows that may need logits.
int first_logit_row(const Run& run) {
  return std::clamp(run.sequence->first_logit_position() - run.sequence->lease.position, 0, run.rows);
}

// How many do, from that one on.
int logit_rows(const Run& run) {
  const int end = std::min(run.sequence->end_logit_position() - run.sequence->lease.position, run.rows);
  return std::max(0, end - first_logit_row(run)) + static_cast<int>(run.draft.size());
}

Batch make_batch(const std::vector<Run>& runs) {
  Batch batch;
  for (const Run& run : runs) {
    const Sequence& sequence = *run.sequence;
    const Lease& lease = sequence.lease;
    const auto first_row = static_cast<int>(batch.tokens.size());
    for (const Token token : TokenSpan(sequence.tokens).subspan(lease.position, run.rows))
      batch.tokens.push_back(token < 0 ? sequence.media.filler : token);
    batch.tokens.insert(batch.tokens.end(), run.draft.begin(), run.draft.end());
    const auto end_row = static_cast<int>(batch.tokens.size());
    batch.sequences.push_back(lease.batch_sequence(first_row, end_row - first_row));
    batch.sequences.back().given = sequence.media.spans;
    batch.sequences.back().adapter = sequence.adapter.get();
    const int first_logit = first_row + first_logit_row(run);
    for (int row = 0; row < logit_rows(run); ++row) batch.logit_rows.push_back(first_logit + row);
  }
  return batch;
}

// Calls `action`, and turns what it throws into a failure.
template <typename Action>
std::optional<Outcome> guarded(const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    return Outcome{Finish::kFailed, error.what()};
  }
}

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Stepper::Stepper(Program& program, const Options& options, Program* draft, std::function<double()> clock)
    : program_(program),
      max_draft_(std::max(0, options.speculation.num_speculative_tokens)),
      clock_(std::move(clock)),
      cache_(program, options.enable_prefix_caching, options.disk_cache, options.cache_observer),
      pacer_(options.max_pause_seconds),
      scheduler_(cache_, pacer_, program.limits()) {
  stats_.speculation.accepted_per_position.resize(max_draft_);
  if (max_draft_ == 0) return;
  drafter_ = draft == nullptr
                 ? make_ngram_drafter(options.speculation)
                 : make_model_drafter(*draft, program.vocab_size(), options.enable_prefix_caching);
}

void Stepper::cancel(RequestId id) {
  if (Sequence* sequence = scheduler_.find(id)) finish(*sequence, {Finish::kCancelled});
}

void Stepper::cancel_all() {
  for (Sequence* sequence : scheduler_.sequences()) finish(*sequence, {Finish::kCancelled});
}

void Stepper::resume(RequestId id) {
  if (Sequence* sequence = scheduler_.find(id)) sequence->paused = false;
}

bool Stepper::step(bool admit_new, const std::function<void()>& on_planned) {
  std::vector<Run> runs = scheduler_.plan(admit_new);
  if (runs.empty()) return false;
  if (on_planned) on_planned();
  const double start = clock_();
  const bool has_streams = runs.front().sequence->is_streaming();
  std::vector<Chunk> prefill;
  for (const Run& run : runs) {
    if (!run.sequence->is_streaming()) prefill.push_back({run.sequence->lease.position, run.rows});
  }

  std::span<float> logits;
  const std::optional<Outcome> failure = guarded([&] {
    if (drafter_) add_drafts(runs);
    logits = program_.run(make_batch(runs));
    return std::nullopt;
  });
  ++stats_.steps;
  for (const Run& run : runs) {
    if (failure) {
      finish(*run.sequence, *failure);
      continue;
    }
    const size_t count = static_cast<size_t>(logit_rows(run)) * program_.vocab_size();
    settle(run, logits.first(count));
    logits = logits.subspan(count);
  }
  if (!failure) pacer_.record(clock_() - start, has_streams, prefill);
  return true;
}

void Stepper::notify_finished() {
  for (const auto& [sequence, outcome] : std::exchange(finished_, {})) sequence->listener->on_finish(outcome);
}

Stats Stepper::stats() const {
  Stats stats = stats_;
  scheduler_.report(stats);
  return stats;
}

void Stepper::add_drafts(std::vector<Run>& runs) {
  int rows_left = program_.limits().max_batch_tokens;
  int logits_left = program_.limits().max_logit_rows;
  for (const Run& run : runs) {
    rows_left -= run.rows;
    logits_left -= logit_rows(run);
  }
  int room =
      std::min({rows_left, logits_left, std::max(max_draft_, kCheapRows - static_cast<int>(runs.size()))});
  for (Run& run : runs) {
    Sequence& sequence = *run.sequence;
    if (room == 0 || !sequence.is_streaming() || run.rows < sequence.uncomputed()) continue;
    // After a miss, recurrent layers read the accepted tokens again. A second miss would add to those.
    if (cache_.geometry().has_state() && run.rows > 1) continue;
    run.draft_room = std::min({sequence.backoff.next_length(), max_draft_, sequence.tokens_left() - 1, room});
    room -= run.draft_room;
  }
  drafter_->propose(runs);
  for (Run& run : runs) {
    // Lookup may run on into a span.
    run.draft.erase(std::ranges::find_if(run.draft, [](Token token) { return token < 0; }), run.draft.end());
    if (run.draft.empty()) continue;
    Lease& lease = run.sequence->lease;
    run.draft.resize(cache_.grow(lease, run.rows + static_cast<int>(run.draft.size())) - run.rows);
    if (!run.draft.empty() && !cache_.save_state(lease)) run.draft.clear();
  }
}

// Samples exactly as plain decoding would. A drafted token that comes true only makes the next row valid.
void Stepper::settle(const Run& run, std::span<float> logits) {
  Sequence& sequence = *run.sequence;
  const auto drafted = static_cast<int>(run.draft.size());
  const int known_rows = logit_rows(run) - drafted;
  const auto take_row = [&] {
    const std::span<float> row = logits.first(program_.vocab_size());
    logits = logits.subspan(row.size());
    return guarded([&] { return sequence.take_logits(row, sampler_); });
  };
  std::optional<Outcome> outcome;
  for (int row = 0; row < known_rows && !outcome; ++row) outcome = take_row();
  int accepted = 0;
  while (!outcome && !sequence.paused && accepted < drafted &&
         sequence.tokens.back() == run.draft[accepted]) {
    ++accepted;
    outcome = take_row();
  }
  if (known_rows > 0) sequence.burst_end = std::min(sequence.burst_end, clock_());
  if (drafted > 0) record_draft(sequence, drafted, accepted);

  if (!outcome || outcome->finish != Finish::kFailed) {
    const bool state_is_ahead = cache_.geometry().has_state() && accepted < drafted;
    cache_.end_saved_state(sequence.lease, state_is_ahead);
    if (!state_is_ahead) scheduler_.advance(sequence, sequence.lease.position + run.rows + accepted);
  }
  if (!outcome) outcome = guarded([&] { return sequence.take_forced_tokens(); });
  if (outcome) finish(sequence, std::move(*outcome));
}

void Stepper::record_draft(Sequence& sequence, int drafted, int accepted) {
  sequence.backoff.record(drafted, accepted);
  SpeculationStats& stats = stats_.speculation;
  ++stats.drafts;
  stats.draft_tokens += drafted;
  stats.accepted_tokens += accepted;
  for (int position = 0; position < accepted; ++position) ++stats.accepted_per_position[position];
}

// What a failed step wrote may be NaN or half done, and is never cached.
void Stepper::finish(Sequence& sequence, Outcome outcome) {
  const bool remember = outcome.finish != Finish::kFailed;
  if (drafter_) drafter_->forget(sequence, remember);
  finished_.emplace_back(scheduler_.remove(sequence, remember), std::move(outcome));
}

}  // namespace sluice::engine
