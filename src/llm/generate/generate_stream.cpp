#include "llm/generate/generate_stream.h"

namespace sluice::llm {
namespace {

class GenerateStream final : public RequestStream {
 public:
  GenerateStream(std::shared_ptr<RequestState> state, std::shared_ptr<SequenceGroup> group,
                 std::vector<RenderedPrompt> prompts, size_t choices)
      : state_(std::move(state)),
        group_(std::move(group)),
        prompts_(std::move(prompts)),
        unfinished_(choices) {}

  ~GenerateStream() override {
    state_->outputs.watch({});
    group_->cancel();
  }

  std::vector<RenderedPrompt> take_prompts() override { return std::move(prompts_); }
  bool finished() const override { return unfinished_ == 0; }
  void watch(std::function<void()> wake) override { state_->outputs.watch(std::move(wake)); }

  std::vector<RequestOutput>& take() override {
    const bool paused = state_->outputs.take(taken_);
    for (const RequestOutput& output : taken_) {
      if (output.events.empty() || !std::holds_alternative<Finished>(output.events.back())) continue;
      group_->close(output.choice);
      --unfinished_;
    }
    if (paused) group_->resume();
    return taken_;
  }

 private:
  std::shared_ptr<RequestState> state_;
  std::shared_ptr<SequenceGroup> group_;
  std::vector<RenderedPrompt> prompts_;
  size_t unfinished_;
  std::vector<RequestOutput> taken_;
};

}  // namespace

void SequenceGroup::submit(size_t choice, engine::Request request) {
  const std::lock_guard lock(mutex_);
  std::optional<engine::RequestId>& id = open_[choice];
  request.batch_index = static_cast<int>(choice);
  id = engine_.submit(std::move(request));
  if (cancelled_) engine_.cancel(*id);
}

void SequenceGroup::close(size_t choice) {
  const std::lock_guard lock(mutex_);
  open_[choice].reset();
}

void SequenceGroup::resume() {
  const std::lock_guard lock(mutex_);
  for (const auto& id : open_) {
    if (id) engine_.resume(*id);
  }
}

void SequenceGroup::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  for (const auto& id : open_) {
    if (id) engine_.cancel(*id);
  }
}

std::unique_ptr<RequestStream> make_generate_stream(std::shared_ptr<RequestState> state,
                                                    std::shared_ptr<SequenceGroup> group,
                                                    std::vector<RenderedPrompt> prompts, size_t choices) {
  return std::make_unique<GenerateStream>(std::move(state), std::move(group), std::move(prompts), choices);
}

}  // namespace sluice::llm
