// What stands behind LLM. No request waits here for its results, so a server can hold thousands open. It also
// has the operations that LLM leaves out: statistics, pausing, and loading adapters.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "llm/generate/generator.h"
#include "llm/pooling/pooler.h"
#include "llm/speech/transcriber.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

struct KvCacheInfo {
  int block_size = 0;
  int num_blocks = 0;
  bool enable_prefix_caching = false;
};

// A running engine, and what loading its model has found. With neither `pooler` nor `speech`, it generates
// text.
struct LoadedModel {
  std::unique_ptr<EngineClient> engine;
  int max_model_len = 0;
  int vocab_size = 0;
  KvCacheInfo kv_cache;
  std::vector<std::string> stop_tokens;  // the family's, as the vocabulary spells them
  std::unique_ptr<LoraRegistry> loras;
  std::unique_ptr<ImageProcessor> images;
  std::optional<PoolerOptions> pooler;
  std::optional<models::SpeechRules> speech;
};

struct LoadedTokenizer {
  std::unique_ptr<chat::Processor> processor;
  std::map<std::string, std::string> special_tokens;  // by role, such as "eos_token"
  SamplingParams sampling_defaults;
};

// Any thread may call any method. Those that take a request may take a while to tokenize or decode it, and
// throw RequestError.
class AsyncLLM {
 public:
  // `stat_logger` may be null, and must outlive it.
  AsyncLLM(EngineArgs args, LoadedTokenizer tokenizer, LoadedModel model, StatLogger* stat_logger);

  const EngineArgs& args() const { return args_; }
  const InputProcessor& inputs() const { return inputs_; }
  const std::map<std::string, std::string>& special_tokens() const { return special_tokens_; }
  const KvCacheInfo& kv_cache() const { return kv_cache_; }
  EngineClient& engine() const { return *engine_; }
  RequestQueue& queue() { return queue_; }
  LoraRegistry* loras() const { return loras_.get(); }  // null without enable_lora

  // A model does exactly one of these three.
  bool generates() const { return generator_.has_value(); }
  bool pools() const { return pooler_.has_value(); }
  bool transcribes() const { return transcriber_.has_value(); }

  // By vLLM's names, such as "generate" and "embed". The usual one is first.
  std::vector<std::string> supported_tasks() const;

  std::unique_ptr<RequestStream> submit(const GenerateRequest& request, SubmitOptions options = {});
  // These throw RequestError if the model has another task.
  Generator& generator();
  const Pooler& pooler() const;
  const Transcriber& transcriber() const;

 private:
  [[noreturn]] void refuse_task(std::string_view task) const;

  const EngineArgs args_;
  const std::map<std::string, std::string> special_tokens_;
  const KvCacheInfo kv_cache_;
  const InputProcessor inputs_;
  const std::unique_ptr<LoraRegistry> loras_;
  RequestQueue queue_;
  const std::unique_ptr<Recorder> recorder_;
  // The engine finishes its open sequences as it is destroyed, and they use the members above.
  const std::unique_ptr<EngineClient> engine_;
  std::optional<Generator> generator_;
  std::optional<Pooler> pooler_;
  std::optional<Transcriber> transcriber_;
};

}  // namespace sluice::llm
