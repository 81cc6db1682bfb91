#include "server/tools/loop.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

class ToolLoop : public std::enable_shared_from_this<ToolLoop> {
 public:
  ToolLoop(GenerateRequest generation, StartTurn start_turn, const ToolServers& servers,
           api::ToolHeaders headers, WorkerPool& threads, llm::RequestQueue& queue)
      : generation_(std::move(generation)),
        conversation_(std::get<Conversation>(generation_.inputs.front())),
        start_turn_(std::move(start_turn)),
        threads_(threads),
        queue_(queue),
        calls_left_(std::min(servers.options().max_calls, generation_.max_tool_calls.value_or(INT32_MAX))),
        sessions_(servers, std::move(headers), [this] { return cancelled_.load(); }) {
    // A hosted call's result must come before any other call.
    conversation_.tool_choice.parallel = false;
    if (calls_left_ == 0)
      std::erase_if(conversation_.tools, [](const Tool& tool) { return tool.hosted.has_value(); });
    turn_ = start_turn_(generation_);
  }

  std::vector<RenderedPrompt> take_prompts() { return turn_->take_prompts(); }

  void watch(std::function<void()> wake) {
    const std::lock_guard lock(mutex_);
    wake_ = std::move(wake);
    if (turn_) turn_->watch(wake_);
    if (wake_ && !ready_.empty()) wake_();
  }

  void take(std::vector<RequestOutput>& outputs) {
    const std::lock_guard lock(mutex_);
    outputs = std::exchange(ready_, {});
    if (!turn_) return;
    bool calls = false;
    for (RequestOutput& output : turn_->take()) {
      calls = read(output);
      outputs.push_back(std::move(output));
    }
    if (!calls) return;
    turn_.reset();
    queue_slot_ = queue_.take_slot();
    threads_.post([self = shared_from_this()] { self->call_tool(); });
  }

  // Closing the sessions blocks, so the last reference is dropped on one of the threads.
  static void cancel(std::shared_ptr<ToolLoop> loop) {
    {
      const std::lock_guard lock(loop->mutex_);
      loop->cancelled_ = true;
      loop->wake_ = nullptr;
      loop->turn_.reset();
    }
    WorkerPool& threads = loop->threads_;
    threads.post([last = std::move(loop)] {});
  }

 private:
  bool is_hosted(const std::string& name) const {
    return std::ranges::any_of(conversation_.tools,
                               [&](const Tool& tool) { return tool.hosted && tool.name == name; });
  }

  // Holds back a hosted call's end, and all that follows it. True if the turn is over and that call is to
  // run.
  bool read(RequestOutput& output) {
    if (std::optional<int>& left = generation_.sampling.max_tokens)
      *left -= static_cast<int>(output.tokens.size());
    for (Event& event : std::exchange(output.events, {})) {
      if (auto* finished = std::get_if<Finished>(&event)) {
        reasoning_tokens_ = finished->reasoning_tokens += reasoning_tokens_;
        const bool asks = has_call_ && finished->reason == FinishReason::kToolCalls;
        if (asks && calls_left_ > 0) return true;
        if (asks) finished->reason = FinishReason::kLength;
      } else {
        if (!has_call_) accumulate(event);
        if (has_call_) continue;
      }
      output.events.push_back(std::move(event));
    }
    return false;
  }

  void accumulate(const Event& event) {
    if (const auto* text = std::get_if<TextDelta>(&event)) {
      assistant_message_.content += text->text;
    } else if (const auto* reasoning = std::get_if<ReasoningDelta>(&event)) {
      assistant_message_.reasoning += reasoning->text;
    } else if (const auto* start = std::get_if<CallStart>(&event)) {
      assistant_message_.tool_calls = {{start->id, start->name}};
    } else if (const auto* arguments = std::get_if<CallArguments>(&event)) {
      assistant_message_.tool_calls.back().arguments += arguments->text;
    } else {
      has_call_ = is_hosted(assistant_message_.tool_calls.back().name);
    }
  }

  // While it runs there is no turn, so nothing else touches the conversation.
  void call_tool() {
    std::shared_ptr<void> slot = std::move(queue_slot_);
    if (cancelled_) return;
    RequestOutput output;
    std::unique_ptr<RequestStream> turn;
    Finished end{.reason = FinishReason::kLength, .reasoning_tokens = reasoning_tokens_};
    try {
      const CallResult result = sessions_.call(assistant_message_.tool_calls.back());
      output.events.emplace_back(CallEnd{result});
      add_to_conversation(result);
      slot.reset();
      if (!cancelled_ && generation_.sampling.max_tokens.value_or(1) > 0) turn = start_turn_(generation_);
    } catch (const std::exception& error) {
      const auto* refusal = dynamic_cast<const RequestError*>(&error);
      if (refusal == nullptr || refusal->kind() != ErrorKind::kContextOverflow)
        end.reason = FinishReason::kFailed;
      if (refusal == nullptr) log::error(std::string("a tool loop failed: ") + error.what());
      end.error =
          refusal != nullptr ? error.what() : "the server failed on this request; its log has the cause";
    }
    if (turn) {
      output.further_prompt_tokens = static_cast<int>(turn->take_prompts().front().tokens.size());
    } else {
      output.events.emplace_back(std::move(end));
    }

    const std::lock_guard lock(mutex_);
    if (cancelled_) return;
    ready_.push_back(std::move(output));
    turn_ = std::move(turn);
    if (turn_) turn_->watch(wake_);
    if (wake_) wake_();
  }

  void add_to_conversation(const CallResult& result) {
    const ToolCall call = assistant_message_.tool_calls.back();
    conversation_.messages.push_back(std::exchange(assistant_message_, {Role::kAssistant}));
    conversation_.messages.push_back(
        {.role = Role::kTool, .content = result.text, .name = call.name, .tool_call_id = call.id});
    conversation_.continue_final_message = false;
    conversation_.add_generation_prompt = true;
    // With no calls left, the model has to answer with what it has.
    conversation_.tool_choice.mode = --calls_left_ > 0 ? ToolChoice::Mode::kAuto : ToolChoice::Mode::kNone;
    has_call_ = false;
  }

  GenerateRequest generation_;
  Conversation& conversation_;
  StartTurn start_turn_;
  WorkerPool& threads_;
  llm::RequestQueue& queue_;
  std::shared_ptr<void> queue_slot_;  // of a call that waits for a thread
  int calls_left_;
  int reasoning_tokens_ = 0;
  Message assistant_message_{Role::kAssistant};
  bool has_call_ = false;
  std::atomic<bool> cancelled_ = false;
  ToolSessions sessions_;

  std::mutex mutex_;
  std::unique_ptr<RequestStream> turn_;
  std::vector<RequestOutput> ready_;
  std::function<void()> wake_;
};

class ToolLoopStream final : public RequestStream {
 public:
  explicit ToolLoopStream(std::shared_ptr<ToolLoop> loop) : loop_(std::move(loop)) {}
  ~ToolLoopStream() override { ToolLoop::cancel(std::move(loop_)); }

  std::vector<RenderedPrompt> take_prompts() override { return loop_->take_prompts(); }
  bool finished() const override { return finished_; }
  void watch(std::function<void()> wake) override { loop_->watch(std::move(wake)); }

  std::vector<RequestOutput>& take() override {
    loop_->take(taken_);
    finished_ = finished_ || std::ranges::any_of(taken_, [](const RequestOutput& output) {
                  return !output.events.empty() && std::holds_alternative<Finished>(output.events.back());
                });
    return taken_;
  }

 private:
  std::shared_ptr<ToolLoop> loop_;
  std::vector<RequestOutput> taken_;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<RequestStream> start_tool_loop(GenerateRequest generation, StartTurn start_turn,
                                               const ToolServers& servers, api::ToolHeaders headers,
                                               WorkerPool& threads, llm::RequestQueue& queue) {
  return std::make_unique<ToolLoopStream>(std::make_shared<ToolLoop>(
      std::move(generation), std::move(start_turn), servers, std::move(headers), threads, queue));
}

}  // namespace sluice::server
