// Embedding, classifying and scoring. Each input is a sequence of the engine, and shares steps with any
// others.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "llm/pooling/prompts.h"
#include "llm/request_queue.h"
#include "llm/stateless_model.h"
#include "sluice/pooling.h"

namespace sluice::llm {

// With vLLM's names, in the enum's order.
inline constexpr std::array<std::pair<PoolingTask, std::string_view>, 5> kPoolingTasks = {
    {{PoolingTask::kEmbed, "embed"},
     {PoolingTask::kClassify, "classify"},
     {PoolingTask::kScore, "score"},
     {PoolingTask::kTokenEmbed, "token_embed"},
     {PoolingTask::kTokenClassify, "token_classify"}}};

// The names of those that a model with these rules has. The usual one is first.
std::vector<std::string> pooling_tasks(const models::PoolingRules& rules);

struct PoolerOptions {
  models::PoolingRules rules;
  int hidden_width = 0;
  std::shared_ptr<StatelessModel> head;  // may be null; runs on the engine thread
  // For requests that do not say.
  std::optional<bool> use_activation;
  std::optional<int> dimensions;
  std::map<std::string, std::string> prompts;  // what an embedding model wants before each kind of text
  std::string task;                            // as PoolerConfig has it
  int max_embed_len = 0;                       // of a text that is embedded in chunks; 0 if none is
  std::optional<Token> pad_token;
};

// Destroying it cancels what is left.
class PoolingJob {
 public:
  explicit PoolingJob(EngineClient& engine) : engine_(engine) {}
  ~PoolingJob();

 private:
  friend class Pooler;
  EngineClient& engine_;
  std::vector<engine::RequestId> ids_;
};

// Any thread may call any method.
class Pooler {
 public:
  // Called once, on the engine thread, with the result or else the cause of a failure.
  using Done = std::function<void(PoolingOutput result, std::string error)>;

  Pooler(const InputProcessor& inputs, RequestQueue& queue, PoolerOptions options);

  bool supports(PoolingTask task) const;
  // What the model was made for.
  PoolingTask usual_task() const;
  // What /pooling does when the request names no task.
  PoolingTask default_task() const;
  std::vector<std::string> tasks() const { return pooling_tasks(options_->rules); }
  const std::vector<std::string>& labels() const { return options_->rules.labels; }
  const std::map<std::string, std::string>& prompts() const { return options_->prompts; }

  // Tokenizes, so it may take a while. Throws RequestError.
  std::unique_ptr<PoolingJob> start(const PoolingRequest& pooling, Done done) const;
  // The prompts that `start` would submit.
  std::vector<PoolingPrompt> prompts_of(const PoolingRequest& pooling) const;

 private:
  void pad(std::vector<PoolingPrompt>& prompts, const PoolingRequest& pooling) const;

  RequestQueue& queue_;
  std::shared_ptr<const PoolerOptions> options_;
  PoolingPrompts prompts_;
};

}  // namespace sluice::llm
