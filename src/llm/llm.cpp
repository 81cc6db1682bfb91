#include "sluice/llm.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <future>

#include "base/limits.h"
#include "base/log.h"
#include "llm/async_llm.h"
#include "llm/generate/completions.h"
#include "llm/loading/load.h"
#include "llm/validation/checks.h"
#include "llm/validation/requests.h"

namespace sluice {
namespace {

// A list may be longer than one request or the queue can hold, so `run` is given it in slices [first, end).
template <typename Run>
void for_each_slice(size_t count, int queue_room, const Run& run) {
  const size_t size = std::clamp(queue_room, 1, limits::kChoices);
  for (size_t first = 0; first < count; first += size) run(first, std::min(count, first + size));
}

std::vector<PoolingInput> pooling_inputs(const std::vector<std::string>& texts, size_t first, size_t end,
                                         std::string_view field) {
  std::vector<PoolingInput> inputs;
  for (size_t index = first; index < end; ++index)
    inputs.push_back({TextInput{texts[index]}, fmt::format("{}[{}]", field, index)});
  return inputs;
}

// `start` begins the work, which gives its result or its error to a callback on the engine's thread.
template <typename Output, typename Start>
Output wait_for(const Start& start) {
  const auto promise = std::make_shared<std::promise<std::pair<Output, std::string>>>();
  auto future = promise->get_future();
  const auto running = start([promise](Output output, std::string error) {
    promise->set_value({std::move(output), std::move(error)});
  });
  auto [output, error] = future.get();
  if (!error.empty()) throw std::runtime_error(error);
  return std::move(output);
}

}  // namespace

LLM::LLM(const EngineArgs& args) : LLM(llm::load(args)) {}
LLM::LLM(std::unique_ptr<llm::AsyncLLM> impl) : impl_(std::move(impl)) {}
LLM::LLM(LLM&& other) noexcept = default;
LLM& LLM::operator=(LLM&& other) noexcept = default;
LLM::~LLM() = default;

std::unique_ptr<RequestStream> LLM::submit(const GenerateRequest& request) {
  llm::validate_contents(request);
  return impl_->submit(request);
}

std::vector<CompletionOutput> LLM::generate(const GenerateRequest& request) {
  llm::validate_contents(request);
  return llm::collect_completions(*impl_->submit(request, {.streamed = false}), request.n);
}

std::vector<CompletionOutput> LLM::generate(const std::vector<std::string>& prompts,
                                            const SamplingParams& sampling) {
  std::vector<CompletionOutput> outputs;
  for_each_slice(prompts.size(), impl_->queue().capacity(), [&](size_t first, size_t end) {
    GenerateRequest request{.sampling = sampling};
    for (size_t index = first; index < end; ++index) request.inputs.emplace_back(TextInput{prompts[index]});
    std::ranges::move(generate(request), std::back_inserter(outputs));
  });
  return outputs;
}

CompletionOutput LLM::chat(const Conversation& conversation, const SamplingParams& sampling) {
  return std::move(generate(GenerateRequest{.inputs = {conversation}, .sampling = sampling}).front());
}

std::vector<std::vector<CompletionOutput>> LLM::beam_search(const std::vector<std::string>& prompts,
                                                            const BeamSearchParams& params) {
  const int width = params.beam_width;
  llm::check_integer("beam_width", width, 1, limits::kBeamWidth);
  std::vector<std::vector<CompletionOutput>> beams(prompts.size());
  const int room = std::min(impl_->queue().capacity(), limits::kChoices) / width;
  for_each_slice(prompts.size(), room, [&](size_t first, size_t end) {
    GenerateRequest request{
        .n = width,
        .sampling = {.ignore_eos = params.ignore_eos, .max_tokens = params.max_tokens, .logprobs = 0},
        .use_beam_search = true,
        .length_penalty = params.length_penalty};
    for (size_t index = first; index < end; ++index) request.inputs.emplace_back(TextInput{prompts[index]});
    std::vector<CompletionOutput> outputs = generate(request);
    for (size_t choice = 0; choice < outputs.size(); ++choice)
      beams[first + choice / width].push_back(std::move(outputs[choice]));
  });
  return beams;
}

PoolingOutput LLM::pool(const PoolingRequest& request) {
  llm::validate_contents(request);
  return wait_for<PoolingOutput>([&](auto done) { return impl_->pooler().start(request, std::move(done)); });
}

std::vector<std::vector<float>> LLM::embed(const std::vector<std::string>& texts) {
  std::vector<std::vector<float>> embeddings;
  for_each_slice(texts.size(), impl_->queue().capacity(), [&](size_t first, size_t end) {
    PoolingOutput output = pool({.inputs = pooling_inputs(texts, first, end, "texts")});
    std::ranges::move(output.values, std::back_inserter(embeddings));
  });
  return embeddings;
}

std::vector<float> LLM::score(const std::string& query, const std::vector<std::string>& documents) {
  std::vector<float> scores;
  // The query may take a place in the queue too.
  for_each_slice(documents.size(), impl_->queue().capacity() - 1, [&](size_t first, size_t end) {
    const PoolingOutput output = pool({.task = PoolingTask::kScore,
                                       .inputs = pooling_inputs(documents, first, end, "documents"),
                                       .queries = {{TextInput{query}, "query"}}});
    for (const std::vector<float>& values : output.values) scores.push_back(values.front());
  });
  return scores;
}

TranscriptionOutput LLM::transcribe(const TranscriptionRequest& request) {
  llm::validate_contents(request);
  return wait_for<TranscriptionOutput>(
      [&](auto done) { return impl_->transcriber().start(request, {.on_end = std::move(done)}); });
}

std::vector<int32_t> LLM::tokenize(const Input& input) const {
  llm::validate_contents(input, "prompt");
  return impl_->inputs().render(input).tokens;
}

std::string LLM::detokenize(std::span<const int32_t> token_ids) const {
  impl_->inputs().check_tokens(token_ids, "token_ids");
  return impl_->inputs().tokenizer().decode(token_ids, false);
}

int LLM::max_model_len() const { return impl_->inputs().max_model_len(); }

void set_log_level(LogLevel level) {
  constexpr std::array kNames = {"debug", "info", "warning", "error", "critical"};
  log::set_level(kNames.at(static_cast<size_t>(level)));
}

}  // namespace sluice
