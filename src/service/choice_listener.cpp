#include "service/choice_listener.h"

#include "base/log.h"

namespace sluice::service {
namespace {

double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

template <typename Delta>
bool join(Event& earlier, const Event& later) {
  auto* first = std::get_if<Delta>(&earlier);
  const auto* second = std::get_if<Delta>(&later);
  if (first != nullptr && second != nullptr) first->text += second->text;
  return first != nullptr && second != nullptr;
}

void join_neighbours(std::vector<Event>& events) {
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

FinishReason finish_reason(engine::Finish finish) {
  switch (finish) {
    case engine::Finish::kStop:
      return FinishReason::kStop;
    case engine::Finish::kLength:
      return FinishReason::kLength;
    case engine::Finish::kCancelled:
      return FinishReason::kCancelled;
    case engine::Finish::kFailed:
      break;
  }
  return FinishReason::kFailed;
}

ChoiceListener::ChoiceListener(std::shared_ptr<RequestState> state, std::shared_ptr<chat::Reply> reply,
                               const engine::Request& request, int choice, int n)
    : state_(std::move(state)), reply_(std::move(reply)), last_token_(state_->arrival) {
  if (request.sampling.prompt_logprobs) first_prompt_token_ = request.prompt.front();
  update_.choice = choice;
  report_.prompt_tokens = static_cast<int>(request.prompt.size());
  report_.max_tokens = *request.sampling.max_tokens;
  report_.n = n;
  report_.temperature = *request.sampling.temperature;
  report_.top_p = *request.sampling.top_p;
}

void ChoiceListener::on_start() { started_ = Clock::now(); }

ScoredPosition ChoiceListener::scored(const PositionLogprobs& logprobs) const {
  const auto score = [&](const TokenLogprob& entry) {
    return TokenScore{entry.token, entry.logprob, entry.rank,
                      std::string(state_->processor.tokenizer().bytes(entry.token))};
  };
  ScoredPosition position{score(logprobs.chosen)};
  for (const TokenLogprob& entry : logprobs.top) position.top.push_back(score(entry));
  return position;
}

void ChoiceListener::on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) {
  PromptResult result{cached_tokens};
  if (first_prompt_token_) result.scores.push_back(scored({{*first_prompt_token_}}));
  for (const PositionLogprobs& position : logprobs) result.scores.push_back(scored(position));
  update_.prompt = std::move(result);
  report_.cached_tokens = cached_tokens;
  state_->observer.on_prompt(report_.prompt_tokens, cached_tokens);
}

bool ChoiceListener::on_token(Token token, std::optional<PositionLogprobs> logprobs) {
  const Clock::time_point now = Clock::now();
  const bool first = report_.output_tokens++ == 0;
  if (first) first_token_ = now;
  state_->observer.on_token(seconds(now - std::exchange(last_token_, now)), first);
  update_.tokens.push_back(token);
  if (logprobs) update_.scores.push_back(scored(*logprobs));
  if (!first && update_.tokens.size() < state_->tokens_per_update) return true;
  return state_->mailbox.put(take_update());
}

RequestOutput ChoiceListener::take_update() {
  update_.events = reply_->take_events();
  join_neighbours(update_.events);
  return std::exchange(update_, RequestOutput{update_.choice});
}

void ChoiceListener::on_finish(const engine::Outcome& outcome) {
  if (outcome.finish == engine::Finish::kFailed) log::error("a request failed: " + outcome.error);
  reply_->finish(finish_reason(outcome.finish), outcome.error);
  RequestOutput update = take_update();
  if (state_->wants_transcript) {
    const bool harmony = state_->processor.dialect_name() == "harmony";
    update.transcript = {reply_->raw(), harmony ? chat::harmony_output_messages(reply_->raw()) : ""};
  }
  if (state_->logged_output_bytes)
    log::info("output: " + reply_->raw().substr(0, *state_->logged_output_bytes));

  const Clock::time_point now = Clock::now();
  report_.finished = std::get<Finished>(update.events.back());
  report_.queued = seconds(started_.value_or(now) - state_->arrival);
  report_.prefill = seconds(first_token_.value_or(now) - started_.value_or(now));
  report_.decode = seconds(now - first_token_.value_or(now));
  state_->observer.on_finish(report_);
  if (state_->tracer != nullptr)
    state_->tracer->add({state_->origin, report_, std::chrono::system_clock::now()});

  auto deliver = [state = state_, update = std::move(update)]() mutable {
    --state->open_sequences;
    state->mailbox.put(std::move(update));
  };
  // A client that has its reply can count on the record being there.
  if (state_->recorder != nullptr) {
    state_->recorder->append(state_->origin, reply_->raw(), report_.finished.reason, std::move(deliver));
  } else {
    deliver();
  }
}

}  // namespace sluice::service
