#include "engine/engine_core.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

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

// The rows of `batch` that are placeholders for the tokens of `sampled`.
std::vector<SampledToken> sampled_tokens(std::span<const ScheduledSequence> batch,
                                         std::span<Sequence* const> sampled) {
  std::unordered_map<const Sequence*, int> indices(sampled.size());
  for (int index = 0; const Sequence* sequence : sampled) indices[sequence] = index++;
  std::vector<SampledToken> tokens;
  for (const ScheduledSequence& scheduled : batch) {
    const auto found = indices.find(scheduled.sequence);
    if (found != indices.end() && scheduled.reaches_end())
      tokens.push_back({scheduled.first_row + scheduled.rows - 1, found->second});
  }
  return tokens;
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
      is_async_(options.async_scheduling && drafter() == nullptr && runner.enable_async()),
      sampler_(runner, wake) {
  if (is_async_) speculator_.enable_async();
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
  if (scheduler_.find(id) != nullptr) wait_for_step();
  Sequence* sequence = scheduler_.find(id);
  if (sequence == nullptr) return;
  sequence->outcome = Outcome{Finish::kCancelled};
  finish(*sequence);
}

void EngineCore::cancel_all() {
  wait_for_step();
  for (const Sequence* sequence : scheduler_.sequences()) cancel(sequence->id);
}

void EngineCore::fail_all(const std::string& error) {
  in_flight_.reset();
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
  const bool was_in_flight = in_flight_.has_value();
  if (sampler_.can_sample_late()) wait_for_step();
  const std::vector<Sequence*> late = in_flight_ ? std::vector<Sequence*>() : sampler_.sample_late();
  sampler_.jump_forward(late);
  finish_ended(late);

  Step step = schedule(admit_new);
  if (step.batch.empty()) {
    wait_for_step();
    finish_ended(scheduler_.take_failed());
    return was_in_flight || !late.empty();
  }
  if (on_scheduled) on_scheduled();

  attempt(step, [&] { forward(step); });
  if (in_flight_) catch_up(step);
  bool stays_in_flight = false;
  attempt(step, [&] { stays_in_flight = sample(step); });
  count(step);
  for (const ScheduledSequence& scheduled : step.batch) commit(scheduled);
  if (stays_in_flight) {
    in_flight_ = std::move(step);
  } else {
    end_step(step, true);
  }
  finish_ended(scheduler_.take_failed());
  return true;
}

void EngineCore::wait_for_step() {
  if (in_flight_) end_step(take_in_flight(), true);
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

EngineCore::Step EngineCore::schedule(bool admit_new) {
  if (in_flight_) std::ranges::for_each(in_flight_->samples.sequences, &Sequence::add_placeholder);
  Step step{scheduler_.schedule(admit_new, drafter())};
  for (const ScheduledSequence& scheduled : step.batch) {
    Sequence& sequence = *scheduled.sequence;
    if (scheduled.is_first) guarded(sequence, [&] { sequence.listener->on_start(); });
    if (!sequence.is_decoding()) step.prefill.push_back({sequence.blocks.position, scheduled.rows});
  }
  step.has_decodes = step.prefill.size() < step.batch.size();
  return step;
}

void EngineCore::attempt(Step& step, const std::function<void()>& action) {
  if (step.has_failed) return;
  try {
    action();
  } catch (...) {
    const Outcome failure{Finish::kFailed, current_error()};
    for (const ScheduledSequence& scheduled : step.batch) scheduled.sequence->outcome = failure;
    step.has_failed = true;
  }
}

// Drafts and masks need the latest tokens, so behind a step in flight they are left to `catch_up`.
void EngineCore::forward(Step& step) {
  step.start = clock_();
  if (!in_flight_) {
    speculator_.propose(step.batch);
    step.wants_drafts = std::ranges::any_of(
        step.batch, [](const ScheduledSequence& scheduled) { return !scheduled.draft.empty(); });
    sampler_.request_masks(step.batch);
  }
  step.forward_start = clock_();
  StepInput input = make_step_input(cache_, step.batch, rolls_back(runner_));
  if (in_flight_) input.sampled_tokens = sampled_tokens(step.batch, in_flight_->samples.sequences);
  if (drafter() != nullptr) drafter()->before_forward(step.batch, input);
  step.id = runner_.forward(std::move(input));
}

// Updates the step in flight, while the pass of the next one runs. A sequence that ends leaves that one too.
void EngineCore::catch_up(Step& step) {
  const Step before = take_in_flight();
  std::vector<Sequence*> ended;
  std::erase_if(step.batch, [&](const ScheduledSequence& scheduled) {
    if (!scheduled.sequence->outcome) return false;
    // A recurrent state cannot go back to before the last token.
    if (cache_.spec().has_state()) commit(scheduled);
    ended.push_back(scheduled.sequence);
    return true;
  });
  finish_ended(ended);
  end_step(before, false);
  step.start = step.forward_start = clock_();
  step.wants_drafts = speculator_.would_draft(step.batch);
  sampler_.request_masks(step.batch);
}

// Appends its tokens. A failure is thrown and not contained, since its blocks are in the prefix cache
// already.
EngineCore::Step EngineCore::take_in_flight() {
  Step step = *std::exchange(in_flight_, std::nullopt);
  sampler_.append(std::move(step.samples));
  speculator_.record(step.batch, clock_() - step.forward_start);
  return step;
}

// Returns whether the tokens are left for a later call to append. They are not if the next step would gain by
// knowing them: for drafts, and for the tokens that a grammar forces.
bool EngineCore::sample(Step& step) {
  const bool needs_tokens =
      step.wants_drafts || std::ranges::any_of(step.batch, [](const ScheduledSequence& scheduled) {
        return scheduled.sequence->mask.is_costly();
      });
  // The end of the pass is the deadline of the masks.
  if (needs_tokens) runner_.wait();
  const double end = clock_();
  for (const ScheduledSequence& scheduled : step.batch) {
    if (scheduled.logit_rows() > 0)
      scheduled.sequence->burst_end = std::min(scheduled.sequence->burst_end, end);
  }
  step.samples = sampler_.request_samples(step.id, step.batch, end - step.forward_start);
  const auto has_ended = [](const ScheduledSequence& scheduled) {
    return scheduled.sequence->outcome.has_value();
  };
  if (is_async_ && !needs_tokens && !step.samples.is_ready() && std::ranges::none_of(step.batch, has_ended))
    return true;

  sampler_.append(std::move(step.samples));
  sampler_.verify_drafts(step.id, step.batch);
  if (rolls_back(runner_)) accept_drafts(step.batch);
  if (drafter() != nullptr) drafter()->observe(step.id, step.batch);
  speculator_.record(step.batch, clock_() - step.forward_start);
  return false;
}

void EngineCore::count(const Step& step) {
  size_t tokens = 0;
  for (const ScheduledSequence& scheduled : step.batch) {
    tokens += scheduled.rows + scheduled.accepted;  // vLLM counts no rejected draft token either
    const Sequence& sequence = *scheduled.sequence;
    stats_.prefill_tokens += std::clamp(sequence.prompt_length - sequence.blocks.position, 0, scheduled.rows);
  }
  ++stats_.steps;
  stats_.step_tokens += tokens;
  ++stats_.steps_by_size.at(std::bit_width(std::max<size_t>(tokens, 1) - 1));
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

void EngineCore::end_step(const Step& step, bool may_jump_forward) {
  std::vector<Sequence*> sequences;
  std::ranges::transform(step.batch, std::back_inserter(sequences), &ScheduledSequence::sequence);
  if (may_jump_forward) sampler_.jump_forward(sequences);
  finish_ended(sequences);
  if (!step.has_failed)
    prefill_budget_.record((clock_() - step.start) / speculator_.slowdown(), step.has_decodes, step.prefill);
}

// One that was in two steps at once may have been finished for the other.
void EngineCore::finish_ended(const std::vector<Sequence*>& sequences) {
  for (Sequence* sequence : sequences) {
    if (sequence->outcome && scheduler_.find(sequence->id) != nullptr) finish(*sequence);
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
