// Turns one sequence's tokens into RequestOutputs, on the engine's thread.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "chat/processor.h"
#include "engine/request.h"
#include "llm/generate/output_queue.h"
#include "llm/replay/recording.h"
#include "llm/stat_logger.h"

namespace sluice::llm {

// What the server adds to a GenerateRequest.
struct SubmitOptions {
  bool streamed = true;  // if not, outputs come in larger pieces
  RecordedRequest recorded;
  // Called for each choice, usually on the engine's thread, so it must be quick. May be empty.
  std::function<void(const FinishedRequestStats&)> on_finish;
  bool dry_run = false;    // makes every check, and then returns no stream
  std::string request_id;  // that Generator::abort knows it by; may be empty
};

// What the choices of one request share. The references are into the AsyncLLM.
struct RequestState {
  const chat::Processor& processor;
  StatLogger& stat_logger;
  Recorder* recorder = nullptr;
  std::shared_ptr<const RecordedRequest> recorded;
  std::function<void(const FinishedRequestStats&)> on_finish;
  bool wants_transcript = false;
  Clock::time_point arrival = Clock::now();
  size_t tokens_per_output = 1;
  std::optional<size_t> logged_output_bytes;
  OutputQueue outputs;
  std::string adapter;
  bool caches_prompts = false;
  bool finishes_with_token = false;
};

class OutputProcessor final : public engine::Listener {
 public:
  OutputProcessor(std::shared_ptr<RequestState> state, std::shared_ptr<chat::Reply> reply,
                  const engine::Request& request, int choice, int n);

  // The slot is released just before the last output is delivered, so that its reader finds the room free.
  void hold(std::shared_ptr<void> queue_slot);

  void on_start() override;
  void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) override;
  bool on_token(Token token, std::optional<PositionLogprobs> logprobs) override;
  void on_finish(const engine::Outcome& outcome) override;

 private:
  ScoredPosition scored(const PositionLogprobs& logprobs) const;
  RequestOutput take_output();

  std::shared_ptr<RequestState> state_;
  std::shared_ptr<chat::Reply> reply_;
  std::shared_ptr<void> queue_slot_;
  std::shared_ptr<void> adapter_use_;
  std::vector<Token> unscored_tokens_;  // at the start of the prompt, with prompt_logprobs
  RequestOutput output_;
  FinishedRequestStats stats_;
  std::optional<Clock::time_point> started_;
  std::optional<Clock::time_point> first_token_;
  std::optional<Clock::time_point> first_content_;
  Clock::time_point last_token_;
};

}  // namespace sluice::llm
