#include "engine/engine_core.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "engine/kv_transfer/disk_connector.h"

namespace sluice::engine {
namespace {

// Also sets each sequence's `first_row` and `first_logit`. With `rolls_back`, drafts leave the states as they
// are.
StepInput make_step_input(const Cache& cache, std::span<ScheduledSequence> batch, bool rolls_back) {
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
    input.sequences.back().draft_rows = rolls_back ? drafted : 0;
    scheduled.first_row = first_row;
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

bool rolls_back(const ModelRunner& runner) {
  return runner.cache_layout().state_bytes > 0 && runner.max_draft_rows() > 0;
}

bool has_failed(const Sequence& sequence) {
  return sequence.outcome && sequence.outcome->finish == Finish::kFailed;
}

}  // namespace

EngineCore::EngineCore(ModelRunner& runner, const Options& options, ModelRunner* draft,
                       std::function<double()> clock, const std::function<void()>& wake)
    : runner_(runner),
      hints_(options.hints),
      clock_(std::move(clock)),
      jobs_(wake),
      connector_(make_connector(options)),
      encoder_(jobs_),
      cache_(runner, options.enable_prefix_caching,
             {connector_.get(), options.disk_cache.fingerprint, &jobs_}, options.cache_observer),
      prefill_budget_(hints_.max_pause_seconds),
      scheduler_(cache_, encoder_, prefill_budget_, runner.limits()),
      speculator_(runner, cache_, options, make_drafter(options, draft), clock_),
      sampler_(runner, wake) {
  if (hints_.max_pause_seconds <= 0)
    throw std::invalid_argument("the engine needs its backend's scheduler hints");
}

std::unique_ptr<Drafter> EngineCore::make_drafter(const Options& options, ModelRunner* draft) {
  if (options.speculation.make_head) return options.speculation.make_head(runner_, cache_);
  if (draft == nullptr || options.speculation.num_speculative_tokens <= 0) return nullptr;
  return make_model_drafter(*draft, runner_.vocab_size(), options.enable_prefix_caching,
                            {connector_.get(), options.disk_cache.draft_fingerprint, &jobs_});
}

void EngineCore::add(std::unique_ptr<Sequence> sequence) {
  if (connector_) sequence->kv_connector = connector_->for_request(sequence->kv_transfer_params);
  scheduler_.add(std::move(sequence));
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
  speculator_.discard_all();
  cache_.discard_all();
}

void EngineCore::resume(RequestId id) {
  if (Sequence* sequence = scheduler_.find(id)) sequence->paused = false;
}

void EngineCore::reset_prefix_cache(bool stored_too) {
  cache_.reset(stored_too);
  speculator_.forget_replies();
  if (Cache* draft = draft_cache()) draft->reset(stored_too);
}

bool EngineCore::submit_writes() {
  const bool has_more = cache_.submit_writes();
  return (draft_cache() != nullptr && draft_cache()->submit_writes()) || has_more;
}

bool EngineCore::step(bool admit_new, const std::function<void()>& on_scheduled) {
  const std::vector<Sequence*> late = sampler_.sample_late();
  end_step(late);

  std::vector<ScheduledSequence> batch = scheduler_.schedule(admit_new, drafter());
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
    tokens += scheduled.rows + scheduled.accepted;  // vLLM counts no rejected draft token either
    const Sequence& sequence = *scheduled.sequence;
    stats_.prefill_tokens += std::clamp(sequence.prompt_length - sequence.blocks.position, 0, scheduled.rows);
  }
  stats_.step_tokens += tokens;
  ++stats_.steps_by_size.at(std::bit_width(std::max<size_t>(tokens, 1) - 1));
  for (const ScheduledSequence& scheduled : batch) commit(scheduled);
  end_step(sequences);
  if (succeeded) prefill_budget_.record((clock_() - start) / speculator_.slowdown(), has_decodes, prefill);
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
  stats.speculation = speculator_.stats();
  scheduler_.report(stats);
  return stats;
}

// False if a model failed, which fails every sequence in the step.
bool EngineCore::execute(std::span<ScheduledSequence> batch) {
  try {
    speculator_.propose(batch);
    sampler_.request_masks(batch);
    const double start = clock_();
    StepInput input = make_step_input(cache_, batch, rolls_back(runner_));
    if (drafter() != nullptr) drafter()->before_forward(batch, input);
    const StepId step = runner_.forward(std::move(input));
    const double end = clock_();
    for (const ScheduledSequence& scheduled : batch) {
      if (scheduled.logit_rows() > 0)
        scheduled.sequence->burst_end = std::min(scheduled.sequence->burst_end, end);
    }
    sampler_.process(step, batch, end - start);
    if (rolls_back(runner_)) accept_drafts(batch);
    if (drafter() != nullptr) drafter()->observe(step, batch);
    speculator_.record(batch, clock_() - start);
    return true;
  } catch (...) {
    const Outcome failure{Finish::kFailed, current_error()};
    for (const ScheduledSequence& scheduled : batch) scheduled.sequence->outcome = failure;
    return false;
  }
}

void EngineCore::accept_drafts(std::span<const ScheduledSequence> batch) {
  std::vector<int> accepted(batch.size());
  std::ranges::transform(batch, accepted.begin(), &ScheduledSequence::accepted);
  if (std::ranges::max(accepted) > 0) runner_.accept_drafts(accepted);
}

// Keeps the computed positions whose tokens are confirmed.
void EngineCore::commit(const ScheduledSequence& scheduled) {
  Sequence& sequence = *scheduled.sequence;
  if (has_failed(sequence)) return;
  const bool state_is_ahead =
      sequence.blocks.saved_state != kNoId && scheduled.accepted < std::ssize(scheduled.draft);
  cache_.end_saved_state(sequence.blocks, state_is_ahead);
  if (!state_is_ahead)
    cache_.commit(sequence.blocks, sequence.tokens,
                  sequence.blocks.position + scheduled.rows + scheduled.accepted);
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
  speculator_.forget(sequence, cache_prefix);
  finished_.push_back(scheduler_.remove(sequence, cache_prefix));
  // A decode server asks for the blocks as soon as the router has this reply.
  if (sequence.kv_transfer_params.do_remote_decode) submit_writes();
}

}  // namespace sluice::engine
