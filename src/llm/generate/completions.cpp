#include "llm/generate/completions.h"

#include <algorithm>
#include <iterator>

#include "sluice/error.h"

namespace sluice::llm {
namespace {

class CompletionBuilder {
 public:
  void add(RequestOutput& output) {
    if (output.prompt) {
      result_.num_cached_tokens = output.prompt->cached_tokens;
      result_.prompt_logprobs = std::move(output.prompt->scores);
    }
    std::ranges::copy(output.tokens, std::back_inserter(result_.token_ids));
    for (const ScoredPosition& position : output.scores)
      result_.cumulative_logprob = result_.cumulative_logprob.value_or(0) + position.chosen.logprob;
    std::ranges::move(output.scores, std::back_inserter(result_.logprobs));
    for (Event& event : output.events) std::visit(*this, event);
  }

  void operator()(const ReasoningDelta& delta) { result_.reasoning += delta.text; }
  void operator()(const TextDelta& delta) { result_.text += delta.text; }
  void operator()(const CallStart& start) { open_call_ = {start.id, start.name}; }
  void operator()(const CallArguments& delta) { open_call_.arguments += delta.text; }
  void operator()(const CallEnd& /*end*/) { result_.tool_calls.push_back(std::move(open_call_)); }

  void operator()(const Finished& finished) {
    if (finished.grammar_failed) throw RequestError("", finished.error);
    if (finished.reason == FinishReason::kFailed) throw std::runtime_error(finished.error);
    result_.finish_reason = finished.reason;
    result_.stop_reason = finished.stop_reason;
  }

  CompletionOutput take() { return std::move(result_); }

 private:
  CompletionOutput result_;
  ToolCall open_call_;
};

}  // namespace

std::vector<CompletionOutput> collect_completions(RequestStream& stream, int n) {
  const std::vector<RenderedPrompt> prompts = stream.take_prompts();
  std::vector<CompletionBuilder> builders(prompts.size() * n);
  while (!stream.finished()) {
    for (RequestOutput& output : stream.next()) builders[output.choice].add(output);
  }
  std::vector<CompletionOutput> results(builders.size());
  for (size_t choice = 0; choice < results.size(); ++choice) {
    results[choice] = builders[choice].take();
    results[choice].prompt_token_ids = prompts[choice / n].tokens;
  }
  return results;
}

}  // namespace sluice::llm
