// What the Python package calls. Requests come as JSON in the HTTP API's fields, and pass through its
// readers, so that both take the same settings and refuse the same faults.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cli/python/keywords.h"
#include "cli/python/notifications.h"
#include "sluice/llm.h"
#include "text/tokenizer.h"

namespace sluice::llm {
class Reloader;
}

namespace sluice::server {
class Metrics;
}

namespace sluice::python {

// A request's place in a ReadyList.
struct Watcher {
  std::shared_ptr<ReadyList> ready;
  int64_t key = 0;
};

// A running request keeps its model loaded. Destroying it cancels it.
struct Generation {
  std::shared_ptr<LLM> llm;
  std::unique_ptr<RequestStream> stream;
};

struct Pooling {
  struct Result {
    PoolingOutput output;
    std::string error;
  };

  std::shared_ptr<LLM> llm;
  std::shared_ptr<void> job;
  std::vector<std::vector<int32_t>> prompts;
  std::shared_ptr<Result> result;  // may be read once the watcher has been told
};

struct ModelInfo {
  int max_model_len = 0;
  int max_num_seqs = 0;
  int vocab_size = 0;
  std::vector<std::string> tasks;  // by vLLM's names, the usual one first
  std::string chat_template;
  std::map<std::string, std::string> special_tokens;
  std::vector<int32_t> stop_token_ids;
  SamplingParams sampling_defaults;
};

// Any thread may call any method. A fault of the caller's is a ConfigError or a RequestError.
class Model {
 public:
  explicit Model(const Keywords& keywords);
  ~Model();

  ModelInfo info() const;
  text::Tokenizer tokenizer() const;
  // The prompt of a body with `messages`, as text and as tokens.
  RenderedPrompt render_chat(const std::string& body) const;

  // `body` has `prompt` or `messages`. With no watcher, it is only checked.
  Generation generate(const std::string& body, const std::string& adapter, bool streamed,
                      const Watcher& watcher) const;
  // `task` is one of ModelInfo's. With no watcher, it is only checked.
  Pooling pool(const std::string& task, const std::string& body, const Watcher& watcher) const;

  void load_adapter(const std::string& name, const std::string& source) const;
  void reset_prefix_cache() const;
  std::string scrape_metrics() const;  // in Prometheus' text format

  // Open requests and new ones wait, until `load`.
  void pause() const;
  // Aborts the open requests, and frees the weights and the cache once those are destroyed. After a `level`
  // of 1, `load` refuses a checkpoint that has changed.
  void unload(int level);
  void load();
  bool is_loaded() const;

 private:
  std::shared_ptr<LLM> loaded() const;

  EngineArgs args_;
  std::shared_ptr<server::Metrics> metrics_;
  mutable std::mutex mutex_;
  std::unique_ptr<llm::Reloader> reloader_;
  int sleep_level_ = 0;
  std::shared_ptr<LLM> llm_;
};

// The checks of a body's sampling fields that need no model.
void check_sampling(const std::string& body);

}  // namespace sluice::python
