// A loaded model, and the engine that runs it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/engine_args.h"
#include "sluice/error.h"
#include "sluice/generate_request.h"
#include "sluice/outputs.h"
#include "sluice/pooling.h"
#include "sluice/request_stream.h"
#include "sluice/speech.h"

namespace sluice {

namespace llm {
class AsyncLLM;
}

// Any thread may call any method, and concurrent requests are batched together. A method throws RequestError
// for a request that it refuses. One that waits for results throws std::runtime_error if the engine fails.
class LLM {
 public:
  // Downloads the model if need be, and loads it. Throws ConfigError for a fault in `args`, and
  // std::runtime_error for any other, such as a damaged checkpoint or too little memory.
  explicit LLM(const EngineArgs& args);
  LLM(LLM&& other) noexcept;
  LLM& operator=(LLM&& other) noexcept;
  ~LLM();

  // Returns once the request is queued.
  std::unique_ptr<RequestStream> submit(const GenerateRequest& request);

  // An output for each prompt, in order. No chat template is applied.
  std::vector<CompletionOutput> generate(const std::vector<std::string>& prompts,
                                         const SamplingParams& sampling = {});
  // `n` outputs for each input.
  std::vector<CompletionOutput> generate(const GenerateRequest& request);
  CompletionOutput chat(const Conversation& conversation, const SamplingParams& sampling = {});
  // For each prompt, its `beam_width` best continuations, best first, each with its `cumulative_logprob`.
  std::vector<std::vector<CompletionOutput>> beam_search(const std::vector<std::string>& prompts,
                                                         const BeamSearchParams& params);

  // A vector for each text.
  std::vector<std::vector<float>> embed(const std::vector<std::string>& texts);
  // How well each document answers the query: a cross-encoder's score, or the cosine of two embeddings.
  std::vector<float> score(const std::string& query, const std::vector<std::string>& documents);
  // Any pooling task, such as classifying, with all of its settings.
  PoolingOutput pool(const PoolingRequest& request);

  TranscriptionOutput transcribe(const TranscriptionRequest& request);

  // The prompt that the model would see.
  std::vector<int32_t> tokenize(const Input& input) const;
  std::string detokenize(std::span<const int32_t> token_ids) const;
  int max_model_len() const;

  // These two are for sluice's own server and commands, and are no part of the stable API.
  explicit LLM(std::unique_ptr<llm::AsyncLLM> impl);
  llm::AsyncLLM& impl() const { return *impl_; }

 private:
  std::unique_ptr<llm::AsyncLLM> impl_;
};

enum class LogLevel { kDebug, kInfo, kWarning, kError, kCritical };

// The process has one log, on standard error. Its level starts at kInfo.
void set_log_level(LogLevel level);

}  // namespace sluice
