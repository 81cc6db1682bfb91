#include "service/submitter.h"

#include "base/log.h"
#include "sluice/error.h"

namespace sluice::service {
namespace {

double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

class CountingListener final : public engine::Listener {
 public:
  CountingListener(const engine::Request& request, Observer& observer, std::atomic<int>& open_sequences)
      : inner_(request.listener), observer_(observer), open_sequences_(open_sequences) {
    report_.prompt_tokens = static_cast<int>(request.prompt.size());
    report_.max_tokens = request.sampling.max_tokens.value_or(0);
  }

  void on_start() override { started_ = Clock::now(); }
  void on_output(std::span<const float> row) override { inner_->on_output(row); }

  void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) override {
    prompted_ = Clock::now();
    report_.cached_tokens = cached_tokens;
    observer_.on_prompt(report_.prompt_tokens, cached_tokens);
    inner_->on_prompt(cached_tokens, std::move(logprobs));
  }

  bool on_token(Token token, std::optional<PositionLogprobs> logprobs) override {
    const Clock::time_point now = Clock::now();
    observer_.on_token(seconds(now - std::exchange(last_token_, now)), report_.output_tokens++ == 0);
    return inner_->on_token(token, std::move(logprobs));
  }

  void on_finish(const engine::Outcome& outcome) override {
    if (outcome.finish == engine::Finish::kFailed) log::error("a request failed: " + outcome.error);
    const Clock::time_point now = Clock::now();
    report_.finished.reason = finish_reason(outcome.finish);
    report_.queued = seconds(started_.value_or(now) - arrival_);
    report_.prefill = seconds(prompted_.value_or(now) - started_.value_or(now));
    report_.decode = seconds(now - prompted_.value_or(now));
    observer_.on_finish(report_);
    --open_sequences_;
    inner_->on_finish(outcome);
  }

 private:
  std::shared_ptr<engine::Listener> inner_;
  Observer& observer_;
  std::atomic<int>& open_sequences_;
  SequenceReport report_;
  Clock::time_point arrival_ = Clock::now();
  Clock::time_point last_token_ = arrival_;
  std::optional<Clock::time_point> started_;
  std::optional<Clock::time_point> prompted_;
};

}  // namespace

engine::RequestId Submitter::submit(engine::Request request) const {
  if (!service_.options().priority_scheduling) request.priority = 0;
  request.listener =
      std::make_shared<CountingListener>(request, service_.observer_, service_.open_sequences_);
  ++service_.open_sequences_;
  try {
    return engine_.submit(std::move(request));
  } catch (const std::invalid_argument& error) {
    --service_.open_sequences_;
    throw RequestError("", error.what());
  }
}

}  // namespace sluice::service
