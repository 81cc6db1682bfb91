#include "engine/engine_core.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "engine/kv_transfer/disk_connector.h"

namespace sluice::engine {
namespace {

// Also sets each sequence's `first_logit`.
StepInput make_step_input(const Cache& cache, std::span<ScheduledSequence> batch) {
  StepInput input;
  for (ScheduledSequence& scheduled : batch) {
    const Sequence& sequence = *scheduled.sequence;
    const auto first_row = static_cast<int>(input.tokens.size());
    const auto drafted = static_cast<int>(scheduled.draft.size());
    for (const Token token : TokenSpan(sequence.tokens).subspan(sequence.blocks.position, scheduled.rows))
      input.tokens.push_back(token < 0 ? sequence.media.placeholder_token : token);
    input.tokens.insert(input.tokens.end(), scheduled.draft.begin(), scheduled.draft.end());
    input.sequences.push_back(cache.step_sequence(sequence.blocks, first_row, scheduled.rows + drafted));
    input.sequences.back().inputs_embeds = sequence.media.inputs_embeds;
    input.sequences.back().adapter = sequence.adapter;
    scheduled.first_logit = static_cast<int>(input.logit_rows.size());
    for (int row = 0; row < scheduled.logit_rows() + drafted; ++row)
      input.logit_rows.push_back(first_row + scheduled.first_logit_row() + row);
  }
  return input;
}

std::shared_ptr<KvConnector> make_connector(const Options& options) {
  if (options.kv_connector || !options.enable_prefix_caching || options.disk_cache.directory.empty())
    return options.kv_connector;
  return std::make_shared<DiskConnector>(options.disk_cache);
}

bool has_failed(const Sequence& sequence) {
  return sequence.outcome && sequence.outcome->finish == Finish::kFailed;
}

}  // namespace

EngineCore::EngineCore(ModelRunner& runner, const Options& options, ModelRunner* draft,
                       std::function<double()> clock, const std::function<void()>& wake)
    : runner_(runner),
      max_draft_(std::max(0, options.speculation.num_speculative_tokens)),
      hints_(options.hints),
      clock_(std::move(clock)),
      jobs_(wake),
      connector_(make_connector(options)),
      encoder_(jobs_),
      cache_(runner, options.enable_prefix_caching,
             {connector_.get(), options.disk_cache.fingerprint, &jobs_}, options.cache_observer),
      prefill_budget_(hints_.max_pause_seconds),
      scheduler_(cache_, encoder_, prefill_budget_, runner.limits()),
      sampler_(runner, wake) {
  if (hints_.max_pause_seconds <= 0 || hints_.first_draft_length <= 0)
    throw std::invalid_argument("the engine needs its backend's scheduler hints");
  stats_.speculation.accepted_per_position.resize(max_draft_);
  if (max_draft_ == 0) return;
  drafter_ = draft == nullptr
                 ? make_ngram_drafter(options.speculation)
                 : make_model_drafter(*draft, runner.vocab_size(), options.enable_prefix_caching,
                                      {connector_.get(), options.disk_cache.draft_fingerprint, &jobs_});
}

void EngineCore::cancel(RequestId id) {
  Sequence* sequence = scheduler_.find(id);
  if (sequence == nullptr) return;
  sequence->outcome = Outcome{Finish::kCancelled};
  finish(*sequence);
}

void EngineCore::cancel_all() {
  for (const Sequence* sequence : scheduler_.sequences()) cancel(sequence->id);
}

void EngineCore::fail_all(const std::string& error) {
  for (std::unique_ptr<Sequence>& sequence : scheduler_.take_all()) {
    if (!sequence->outcome) sequence->outcome = Outcome{Finish::kFailed, error};
    sampler_.forget(*sequence);
    finished_.push_back(std::move(sequence));
  }
  if (drafter_) drafter_->discard_all();
  cache_.discard_all();
}

void EngineCore::resume(RequestId id) {
  if (Sequence* sequence = scheduler_.find(id)) sequence->paused = false;
}

void EngineCore::reset_prefix_cache(bool stored_too) {
  cache_.reset(stored_too);
  if (Cache* draft = draft_cache()) draft->reset(stored_too);
}

bool EngineCore::submit_writes() {
  const bool has_more = cache_.submit_writes();
  return (draft_cache() != nullptr && draft_cache()->submit_writes()) || has_more;
}

bool EngineCore::step(bool admit_new, const std::function<void()>& on_scheduled) {
  const std::vector<Sequence*> late = sampler_.sample_late();
  end_step(late);

  std::vector<ScheduledSequence> batch = scheduler_.schedule(admit_new, drafter_.get());
  for (Sequence* sequence : scheduler_.take_failed()) finish(*sequence);
  if (batch.empty()) return !late.empty();
  std::vector<Sequence*> sequences;
  std::vector<Chunk> prefill;
  for (const ScheduledSequence& scheduled : batch) {
    Sequence& sequence = *scheduled.sequence;
    sequences.push_back(&sequence);
    if (scheduled.is_first) guarded(sequence, [&] { sequence.listener->on_start(); });
    if (!sequence.is_decoding()) prefill.push_back({sequence.blocks.position, scheduled.rows});
  }
  if (on_scheduled) on_scheduled();

  const double start = clock_();
  const bool has_decodes = prefill.size() < batch.size();
  const bool succeeded = execute(batch);
  ++stats_.steps;
  size_t tokens = 0;
  for (const ScheduledSequence& scheduled : batch) {
    tokens += scheduled.rows + scheduled.draft.size();
    const Sequence& sequence = *scheduled.sequence;
    stats_.prefill_tokens += std::clamp(sequence.prompt_length - sequence.blocks.position, 0, scheduled.rows);
  }
  stats_.step_tokens += tokens;
  ++stats_.steps_by_size.at(std::bit_width(std::max<size_t>(tokens, 1) - 1));
  for (const ScheduledSequence& scheduled : batch) commit(scheduled);
  end_step(sequences);
  if (succeeded) prefill_budget_.record(clock_() - start, has_decodes, prefill);
  return true;
}

void EngineCore::notify_finished() {
  for (std::unique_ptr<Sequence>& sequence : std::exchange(finished_, {})) {
    if (sequence->mask.is_pending()) {
      finished_.push_back(std::move(sequence));
      continue;
    }
    try {
      sequence->outcome->preemptions = sequence->preemptions;
      sequence->listener->on_finish(*sequence->outcome);
    } catch (...) {
      log::error("a request could not be finished: " + current_error());
    }
  }
}

Stats EngineCore::stats() const {
  Stats stats = stats_;
  scheduler_.report(stats);
  return stats;
}

// False if a model failed, which fails every sequence in the step.
bool EngineCore::execute(std::span<ScheduledSequence> batch) {
  try {
    sampler_.request_masks(batch);
    if (drafter_) add_drafts(batch);
    const double start = clock_();
    const StepId step = runner_.forward(make_step_input(cache_, batch));
    const double end = clock_();
    for (const ScheduledSequence& scheduled : batch) {
      if (scheduled.logit_rows() > 0)
        scheduled.sequence->burst_end = std::min(scheduled.sequence->burst_end, end);
    }
    sampler_.process(step, batch, end - start);
    return true;
  } catch (...) {
    const Outcome failure{Finish::kFailed, current_error()};
    for (const ScheduledSequence& scheduled : batch) scheduled.sequence->outcome = failure;
    return false;
  }
}

void EngineCore::add_drafts(std::span<ScheduledSequence> batch) {
  int rows_left = runner_.limits().max_batch_tokens;
  int logits_left = runner_.limits().max_logit_rows;
  for (const ScheduledSequence& scheduled : batch) {
    rows_left -= scheduled.rows;
    logits_left -= scheduled.logit_rows();
  }
  const int cheap_rows = std::max(max_draft_, hints_.memory_bound_rows - static_cast<int>(batch.size()));
  int room = std::min({rows_left, logits_left, cheap_rows});
  for (ScheduledSequence& scheduled : batch) {
    Sequence& sequence = *scheduled.sequence;
    if (room == 0 || !sequence.is_decoding() || !scheduled.reaches_end()) continue;
    // After a rejection, recurrent layers recompute the accepted tokens. A second one would add to those.
    if (cache_.spec().has_state() && scheduled.rows > 1) continue;
    const int length = sequence.draft_length.next(hints_.first_draft_length);
    scheduled.max_draft_tokens = std::min({length, max_draft_, sequence.tokens_left() - 1, room});
    room -= scheduled.max_draft_tokens;
  }
  drafter_->propose(batch);
  for (ScheduledSequence& scheduled : batch) {
    std::vector<Token>& draft = scheduled.draft;
    // An n-gram match may continue into input embeddings, which are no tokens.
    draft.erase(std::ranges::find_if(draft, [](Token token) { return token < 0; }), draft.end());
    if (draft.empty()) continue;
    SequenceBlocks& blocks = scheduled.sequence->blocks;
    draft.resize(cache_.grow(blocks, scheduled.rows + static_cast<int>(draft.size())) - scheduled.rows);
    if (!draft.empty() && !cache_.save_state(blocks)) draft.clear();
  }
}

// Keeps the computed positions whose tokens are confirmed.
void EngineCore::commit(const ScheduledSequence& scheduled) {
  Sequence& sequence = *scheduled.sequence;
  if (has_failed(sequence)) return;
  const auto drafted = static_cast<int>(scheduled.draft.size());
  if (drafted > 0) record_draft(sequence, drafted, scheduled.accepted);
  const bool state_is_ahead = cache_.spec().has_state() && scheduled.accepted < drafted;
  cache_.end_saved_state(sequence.blocks, state_is_ahead);
  if (!state_is_ahead)
    cache_.commit(sequence.blocks, sequence.tokens,
                  sequence.blocks.position + scheduled.rows + scheduled.accepted);
}

void EngineCore::record_draft(Sequence& sequence, int drafted, int accepted) {
  sequence.draft_length.record(drafted, accepted);
  SpeculationStats& stats = stats_.speculation;
  ++stats.drafts;
  stats.draft_tokens += drafted;
  stats.accepted_tokens += accepted;
  for (int position = 0; position < accepted; ++position) ++stats.accepted_per_position[position];
}

void EngineCore::end_step(const std::vector<Sequence*>& sequences) {
  sampler_.jump_forward(sequences);
  for (Sequence* sequence : sequences) {
    if (sequence->outcome) finish(*sequence);
  }
}

// What a failed step wrote may be NaN or half done, and is never cached.
void EngineCore::finish(Sequence& sequence) {
  const bool cache_prefix = !has_failed(sequence);
  sampler_.forget(sequence);
  if (drafter_) drafter_->forget(sequence, cache_prefix);
  finished_.push_back(scheduler_.remove(sequence, cache_prefix));
}

}  // namespace sluice::engine
