// The RequestStream of a request whose choices are each one sequence of the engine.
#pragma once

#include <atomic>
#include <mutex>

#include "llm/engine_client.h"
#include "llm/generate/output_processor.h"
#include "sluice/request_stream.h"

namespace sluice::llm {

// One request's sequences. Any thread may use it, also once the stream is gone.
class SequenceGroup {
 public:
  SequenceGroup(EngineClient& engine, size_t choices) : engine_(engine), open_(choices) {}

  // A choice that comes after `cancel` is cancelled at once.
  void submit(size_t choice, engine::Request request);
  void close(size_t choice);
  void resume();
  void cancel();
  bool is_cancelled() const { return cancelled_; }

 private:
  EngineClient& engine_;
  std::mutex mutex_;
  std::vector<std::optional<engine::RequestId>> open_;  // by choice; empty unless it is in the engine
  std::atomic<bool> cancelled_ = false;
};

std::unique_ptr<RequestStream> make_generate_stream(std::shared_ptr<RequestState> state,
                                                    std::shared_ptr<SequenceGroup> group,
                                                    std::vector<RenderedPrompt> prompts, size_t choices);

}  // namespace sluice::llm
