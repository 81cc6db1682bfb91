#include "llm/generate/output_processor.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "executor/sampler.h"
#include "llm/request_queue.h"

namespace sluice::llm {
namespace {

template <typename Delta>
bool join(Event& earlier, const Event& later) {
  auto* first = std::get_if<Delta>(&earlier);
  const auto* second = std::get_if<Delta>(&later);
  if (first != nullptr && second != nullptr) first->text += second->text;
  return first != nullptr && second != nullptr;
}

void merge_adjacent_deltas(std::vector<Event>& events) {
  if (events.size() < 2) return;
  std::vector<Event> joined;
  for (Event& event : events) {
    if (joined.empty() ||
        !(join<TextDelta>(joined.back(), event) || join<ReasoningDelta>(joined.back(), event) ||
          join<CallArguments>(joined.back(), event))) {
      joined.push_back(std::move(event));
    }
  }
  events = std::move(joined);
}

}  // namespace

OutputProcessor::OutputProcessor(std::shared_ptr<RequestState> state, std::shared_ptr<chat::Reply> reply,
                                 const engine::Request& request, int choice, int n)
    : state_(std::move(state)), reply_(std::move(reply)), last_token_(state_->arrival) {
  if (request.sampling.prompt_logprobs)
    unscored_tokens_.assign(request.prompt.begin(),
                            request.prompt.begin() + request.sampling.prompt_logprob_start + 1);
  output_.choice = choice;
  stats_.prompt_tokens = static_cast<int>(request.prompt.size());
  stats_.max_tokens = *request.sampling.max_tokens;
  stats_.n = n;
  stats_.temperature = *request.sampling.temperature;
  stats_.top_p = *request.sampling.top_p;
}

void OutputProcessor::hold(std::shared_ptr<void> queue_slot) {
  queue_slot_ = std::move(queue_slot);
  if (!state_->adapter.empty()) adapter_use_ = state_->stat_logger.track_adapter(state_->adapter, false);
}

void OutputProcessor::on_start() {
  started_ = Clock::now();
  if (adapter_use_) adapter_use_ = state_->stat_logger.track_adapter(state_->adapter, true);
}

ScoredPosition OutputProcessor::scored(const PositionLogprobs& logprobs) const {
  const auto score = [&](const TokenLogprob& entry) {
    return TokenScore{entry.token, entry.logprob, entry.rank,
                      std::string(state_->processor.tokenizer().bytes(entry.token))};
  };
  ScoredPosition position{score(logprobs.chosen), {}, logprobs.sampling_mask, logprobs.listed_logprobs};
  for (const TokenLogprob& entry : logprobs.top) position.top.push_back(score(entry));
  return position;
}

void OutputProcessor::on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) {
  PromptResult result{cached_tokens};
  if (state_->caches_prompts) {
    const int in_whole_blocks = stats_.prompt_tokens / kBlockTokens * kBlockTokens;
    result.cache_creation_tokens = std::max(0, in_whole_blocks - cached_tokens);
  }
  for (const Token token : unscored_tokens_) result.scores.push_back(scored({{token}}));
  for (const PositionLogprobs& position : logprobs) result.scores.push_back(scored(position));
  output_.prompt = std::move(result);
  stats_.cached_tokens = cached_tokens;
  state_->stat_logger.on_prompt(stats_.prompt_tokens, cached_tokens);
}

bool OutputProcessor::on_token(Token token, std::optional<PositionLogprobs> logprobs) {
  const Clock::time_point now = Clock::now();
  const bool first = stats_.output_tokens++ == 0;
  if (first) first_token_ = now;
  state_->stat_logger.on_token(seconds(now - std::exchange(last_token_, now)), first);
  output_.tokens.push_back(token);
  if (logprobs) output_.scores.push_back(scored(*logprobs));
  if (state_->finishes_with_token && (reply_->has_stopped() || stats_.output_tokens == stats_.max_tokens))
    return true;
  if (!first && output_.tokens.size() < state_->tokens_per_output) return true;
  return state_->outputs.put(take_output());
}

RequestOutput OutputProcessor::take_output() {
  output_.events = reply_->take_events();
  merge_adjacent_deltas(output_.events);
  const auto is_text = [](const Event& event) { return std::holds_alternative<TextDelta>(event); };
  if (!first_content_ && std::ranges::any_of(output_.events, is_text)) first_content_ = last_token_;
  return std::exchange(output_, RequestOutput{output_.choice});
}

void OutputProcessor::on_finish(const engine::Outcome& outcome) {
  if (outcome.finish == engine::Finish::kFailed) log::error("a request failed: " + outcome.error);
  reply_->finish(finish_reason(outcome.finish), outcome.error);
  RequestOutput output = take_output();
  if (state_->wants_transcript) {
    const bool harmony = state_->processor.dialect_name() == "harmony";
    output.transcript = {reply_->raw(), harmony ? chat::harmony_output_messages(reply_->raw()) : ""};
  }
  if (state_->logged_output_bytes)
    log::info("output: " + reply_->raw().substr(0, *state_->logged_output_bytes));

  const Clock::time_point now = Clock::now();
  stats_.finished = std::get<Finished>(output.events.back());
  stats_.queued = seconds(started_.value_or(now) - state_->arrival);
  stats_.prefill = seconds(first_token_.value_or(now) - started_.value_or(now));
  stats_.decode = seconds(now - first_token_.value_or(now));
  stats_.preemptions = outcome.preemptions;
  stats_.is_corrupted = outcome.error == kNonFiniteLogits;
  output.metrics = {stats_.queued, stats_.prefill, stats_.decode};
  if (first_content_ && started_) output.metrics->first_content_time = seconds(*first_content_ - *started_);
  adapter_use_.reset();
  state_->stat_logger.on_finish(stats_);
  if (state_->on_finish) state_->on_finish(stats_);

  auto deliver = [state = state_, slot = std::move(queue_slot_), output = std::move(output)]() mutable {
    slot.reset();
    state->outputs.put(std::move(output));
  };
  // A client that has its reply can count on the record being there.
  if (state_->recorder != nullptr) {
    state_->recorder->append(state_->recorded, reply_->raw(), stats_.finished.reason, std::move(deliver));
  } else {
    deliver();
  }
}

}  // namespace sluice::llm
