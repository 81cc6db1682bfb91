// Turns one sequence's results into RequestOutputs.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>

#include "chat/processor.h"
#include "engine/request.h"
#include "service/mailbox.h"
#include "service/observer.h"
#include "service/recording.h"
#include "service/tracer.h"

namespace sluice::service {

using Clock = std::chrono::steady_clock;

// What the choices of one request have in common. The references are into the Service.
struct RequestState {
  const chat::Processor& processor;
  Observer& observer;
  std::atomic<int>& open_sequences;
  Recorder* recorder = nullptr;
  std::shared_ptr<const Origin> origin;
  Clock::time_point arrival;
  Tracer* tracer = nullptr;
  size_t tokens_per_update = 1;
  bool wants_transcript = false;
  std::optional<size_t> logged_output_bytes;
  Mailbox mailbox;
};

class ChoiceListener final : public engine::Listener {
 public:
  ChoiceListener(std::shared_ptr<RequestState> state, std::shared_ptr<chat::Reply> reply,
                 const engine::Request& request, int choice, int n);

  void on_start() override;
  void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) override;
  bool on_token(Token token, std::optional<PositionLogprobs> logprobs) override;
  void on_finish(const engine::Outcome& outcome) override;

 private:
  ScoredPosition scored(const PositionLogprobs& logprobs) const;
  RequestOutput take_update();

  std::shared_ptr<RequestState> state_;
  std::shared_ptr<chat::Reply> reply_;
  std::optional<Token> first_prompt_token_;  // when the prompt is scored
  RequestOutput update_;
  SequenceReport report_;
  std::optional<Clock::time_point> started_;
  std::optional<Clock::time_point> first_token_;
  Clock::time_point last_token_;
};

FinishReason finish_reason(engine::Finish finish);

}  // namespace sluice::service
