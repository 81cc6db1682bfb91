#include "llm/request_queue.h"

#include <fmt/core.h>

#include <utility>

#include "base/log.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

class NullStatLogger final : public StatLogger {
 public:
  void on_prompt(int /*tokens*/, int /*cached_tokens*/) override {}
  void on_token(double /*seconds*/, bool /*first*/) override {}
  void on_finish(const FinishedRequestStats& /*stats*/) override {}
};

StatLogger& or_null_logger(StatLogger* stat_logger) {
  static NullStatLogger null;
  return stat_logger != nullptr ? *stat_logger : null;
}

class TrackingListener final : public engine::Listener {
 public:
  TrackingListener(const engine::Request& request, StatLogger& stat_logger, std::shared_ptr<void> slot)
      : inner_(request.listener), stat_logger_(stat_logger), slot_(std::move(slot)) {
    stats_.prompt_tokens = static_cast<int>(request.prompt.size());
    stats_.max_tokens = request.sampling.max_tokens.value_or(0);
  }

  void on_start() override { started_ = Clock::now(); }
  void on_output(std::span<const float> row) override { inner_->on_output(row); }

  void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) override {
    prompted_ = Clock::now();
    stats_.cached_tokens = cached_tokens;
    stat_logger_.on_prompt(stats_.prompt_tokens, cached_tokens);
    inner_->on_prompt(cached_tokens, std::move(logprobs));
  }

  bool on_token(Token token, std::optional<PositionLogprobs> logprobs) override {
    const Clock::time_point now = Clock::now();
    stat_logger_.on_token(seconds(now - std::exchange(last_token_, now)), stats_.output_tokens++ == 0);
    return inner_->on_token(token, std::move(logprobs));
  }

  void on_finish(const engine::Outcome& outcome) override {
    if (outcome.finish == engine::Finish::kFailed) log::error("a request failed: " + outcome.error);
    const Clock::time_point now = Clock::now();
    stats_.finished.reason = finish_reason(outcome.finish);
    stats_.queued = seconds(started_.value_or(now) - arrival_);
    stats_.prefill = seconds(prompted_.value_or(now) - started_.value_or(now));
    stats_.decode = seconds(now - prompted_.value_or(now));
    stats_.preemptions = outcome.preemptions;
    stat_logger_.on_finish(stats_);
    slot_.reset();
    inner_->on_finish(outcome);
  }

 private:
  std::shared_ptr<engine::Listener> inner_;
  StatLogger& stat_logger_;
  std::shared_ptr<void> slot_;
  FinishedRequestStats stats_;
  Clock::time_point arrival_ = Clock::now();
  Clock::time_point last_token_ = arrival_;
  std::optional<Clock::time_point> started_;
  std::optional<Clock::time_point> prompted_;
};

}  // namespace

RequestQueue::RequestQueue(EngineClient& engine, SchedulerConfig config, StatLogger* stat_logger)
    : engine_(engine), config_(config), stat_logger_(or_null_logger(stat_logger)) {}

void RequestQueue::check_room(int sequences) const {
  if (sequences <= capacity() - size_) return;
  stat_logger_.on_rejection();
  throw RequestError(
      "", fmt::format("the queue is full: the limit (--max-num-queued-reqs) is {} sequences", capacity()),
      sequences > capacity() ? ErrorKind::kInvalid : ErrorKind::kOverloaded);
}

std::shared_ptr<void> RequestQueue::take_slot() {
  ++size_;
  return {this, [this](void* /*same*/) { --size_; }};
}

int RequestQueue::priority(int requested) const {
  return config_.policy == SchedulerConfig::Policy::kPriority ? requested : 0;
}

engine::Request RequestQueue::tracked(engine::Request request) {
  request.priority = priority(request.priority);
  request.listener = std::make_shared<TrackingListener>(request, stat_logger_, take_slot());
  return request;
}

engine::RequestId RequestQueue::submit_tracked(engine::Request request) {
  try {
    return engine_.submit(tracked(std::move(request)));
  } catch (const std::invalid_argument& error) {
    throw RequestError("", error.what());
  }
}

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

}  // namespace sluice::llm
