#include "service/choices_job.h"

namespace sluice::service {
namespace {

class ChoicesJob final : public RequestStream {
 public:
  ChoicesJob(std::shared_ptr<RequestState> state, std::shared_ptr<Sequences> sequences,
             std::vector<RenderedPrompt> prompts)
      : state_(std::move(state)), sequences_(std::move(sequences)), prompts_(std::move(prompts)) {}

  ~ChoicesJob() override {
    state_->mailbox.watch({});
    sequences_->cancel();
  }

  std::vector<RenderedPrompt> take_prompts() override { return std::move(prompts_); }
  void watch(std::function<void()> wake) override { state_->mailbox.watch(std::move(wake)); }

  std::vector<RequestOutput>& take() override {
    const bool paused = state_->mailbox.take(taken_);
    for (const RequestOutput& update : taken_) {
      if (!update.events.empty() && std::holds_alternative<Finished>(update.events.back()))
        sequences_->close(update.choice);
    }
    if (paused) sequences_->resume();
    return taken_;
  }

 private:
  std::shared_ptr<RequestState> state_;
  std::shared_ptr<Sequences> sequences_;
  std::vector<RenderedPrompt> prompts_;
  std::vector<RequestOutput> taken_;
};

}  // namespace

void Sequences::submit(engine::Request request, chat::Reply& reply) {
  const std::lock_guard lock(mutex_);
  std::optional<engine::RequestId>& id = open_.emplace_back();
  id = runner_.submit(std::move(request), reply);
  if (cancelled_) runner_.cancel(*id);
}

void Sequences::close(size_t choice) {
  const std::lock_guard lock(mutex_);
  if (choice < open_.size()) open_[choice].reset();
}

void Sequences::resume() {
  const std::lock_guard lock(mutex_);
  for (const auto& id : open_) {
    if (id) runner_.resume(*id);
  }
}

void Sequences::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  for (const auto& id : open_) {
    if (id) runner_.cancel(*id);
  }
}

std::unique_ptr<RequestStream> make_choices_job(std::shared_ptr<RequestState> state,
                                                std::shared_ptr<Sequences> sequences,
                                                std::vector<RenderedPrompt> prompts) {
  return std::make_unique<ChoicesJob>(std::move(state), std::move(sequences), std::move(prompts));
}

}  // namespace sluice::service
