// A RequestStream whose choices are each one sequence of the runner.
#pragma once

#include "service/choice_listener.h"
#include "service/runner.h"
#include "sluice/request_stream.h"

namespace sluice::service {

// A job's sequences. Any thread may use it, also once the job is gone.
class Sequences {
 public:
  explicit Sequences(Runner& runner) : runner_(runner) {}

  // Takes the choices in order. One that comes after `cancel` is cancelled at once.
  void submit(engine::Request request, chat::Reply& reply);
  void close(size_t choice);
  void resume();
  void cancel();
  bool is_cancelled() const { return cancelled_; }

 private:
  Runner& runner_;
  std::mutex mutex_;
  std::vector<std::optional<engine::RequestId>> open_;  // by choice; empty once it has finished
  std::atomic<bool> cancelled_ = false;
};

std::unique_ptr<RequestStream> make_choices_job(std::shared_ptr<RequestState> state,
                                                std::shared_ptr<Sequences> sequences,
                                                std::vector<RenderedPrompt> prompts);

}  // namespace sluice::service
