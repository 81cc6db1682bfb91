#include "cli/python/model.h"

#include "api/chat_completions.h"
#include "api/parameters.h"
#include "api/pooling.h"
#include "base/limits.h"
#include "hub/hub.h"
#include "llm/async_llm.h"
#include "llm/loading/reloader.h"
#include "llm/validation/requests.h"
#include "server/metrics.h"

namespace sluice::python {
namespace {

GenerateRequest read_request(const api::Field& body) {
  GenerateRequest request = api::read_parameters(body);
  request.n = body["n"].integer(1, limits::kChoices).value_or(1);
  request.sampling.max_tokens = body["max_tokens"].integer(1);
  request.sampling.logprobs = body["logprobs"].integer(-1);
  body["thinking_token_budget"].integer(-1);
  return request;
}

Input read_input(const api::Field& body, const llm::AsyncLLM& model) {
  if (body["messages"]) return api::read_chat_conversation(body, model.inputs().images() != nullptr);
  const api::Field prompt = body["prompt"];
  if (!prompt) return body["prompt_token_ids"].required().token_ids();
  return TextInput{std::string(prompt.text()), body["add_special_tokens"].boolean().value_or(true)};
}

}  // namespace

Model::Model(const Keywords& keywords) : args_(read_keywords(keywords)) {
  const std::vector<std::string>& names = args_.model.served_model_name;
  metrics_ = std::make_shared<server::Metrics>(names.empty() ? args_.model.model : names.front());
  reloader_ = std::make_unique<llm::Reloader>(args_, llm::Hooks{metrics_.get()});
  load();
}

Model::~Model() = default;

void Model::load() {
  const std::lock_guard lock(mutex_);
  if (llm_) return llm_->impl().engine().unpause();
  try {
    // A request may outlive this object, and its engine still reports to the metrics.
    llm_ = {new LLM(reloader_->load({.same_weights = sleep_level_ == 1})),
            [metrics = metrics_](const LLM* loaded) {
              delete loaded;
              llm::release_freed_memory();
            }};
  } catch (const hub::ModelUnavailable& error) {
    throw ConfigError(error.what());
  }
}

void Model::pause() const { loaded()->impl().engine().pause(engine::PauseMode::kKeep); }

void Model::unload(int level) {
  const std::lock_guard lock(mutex_);
  sleep_level_ = level;
  if (const std::shared_ptr<LLM> llm = std::exchange(llm_, nullptr))
    llm->impl().engine().pause(engine::PauseMode::kAbort);
}

bool Model::is_loaded() const {
  const std::lock_guard lock(mutex_);
  return llm_ != nullptr;
}

std::shared_ptr<LLM> Model::loaded() const {
  const std::lock_guard lock(mutex_);
  if (!llm_) throw std::runtime_error("the model is asleep: call wake_up() first");
  return llm_;
}

ModelInfo Model::info() const {
  const std::shared_ptr<LLM> llm = loaded();
  const llm::InputProcessor& inputs = llm->impl().inputs();
  const std::span<const int32_t> stops = inputs.chat().stop_tokens();
  return {.max_model_len = inputs.max_model_len(),
          .max_num_seqs = args_.scheduler.max_num_seqs,
          .vocab_size = inputs.vocab_size(),
          .tasks = llm->impl().supported_tasks(),
          .chat_template = inputs.chat().chat_template(),
          .special_tokens = llm->impl().special_tokens(),
          .stop_token_ids = {stops.begin(), stops.end()},
          .sampling_defaults = inputs.resolve({}, 0)};
}

text::Tokenizer Model::tokenizer() const { return loaded()->impl().inputs().tokenizer(); }

RenderedPrompt Model::render_chat(const std::string& body) const {
  const std::shared_ptr<LLM> llm = loaded();
  const api::json::value value = api::parse_object(body, "the conversation");
  auto prompt = llm->impl().inputs().render(read_input(api::Field(value), llm->impl()));
  return {std::move(prompt.tokens), {std::move(prompt.text)}};
}

Generation Model::generate(const std::string& body, const std::string& adapter, bool streamed,
                           const Watcher& watcher) const {
  Generation generation{loaded()};
  llm::AsyncLLM& model = generation.llm->impl();
  const api::json::value value = api::parse_object(body, "the request");
  GenerateRequest request = read_request(api::Field(value));
  const Input& input = request.inputs.emplace_back(read_input(api::Field(value), model));
  request.adapter = adapter;
  request.wants_transcript = std::holds_alternative<Conversation>(input);
  const bool dry_run = watcher.ready == nullptr;
  if (dry_run) request.sampling.seed = 0;  // so that a check uses up none of the engine's seeds
  llm::SubmitOptions options{.streamed = streamed, .dry_run = dry_run};
  if (!args_.observability.record.empty())
    options.recorded = {request.wants_transcript ? "/v1/chat/completions" : "/v1/completions", body};
  generation.stream = model.submit(request, std::move(options));
  if (!dry_run) generation.stream->watch([watcher] { watcher.ready->push(watcher.key); });
  return generation;
}

Pooling Model::pool(const std::string& task, const std::string& body, const Watcher& watcher) const {
  Pooling pooling{.llm = loaded(), .result = std::make_shared<Pooling::Result>()};
  const llm::Pooler& pooler = pooling.llm->impl().pooler();
  const api::json::value value = api::parse_object(body, "the request");
  const auto read = task == "score" ? api::read_score : api::read_embeddings;
  const api::Context context;
  PoolingRequest request = read(api::Field(value), {context, pooler.usual_task(), pooler.labels()}).pooling;
  for (const auto& [known, name] : llm::kPoolingTasks) {
    if (task == name) request.task = known;
  }
  for (llm::PoolingPrompt& prompt : pooler.prompts_of(request))
    pooling.prompts.push_back(std::move(prompt.tokens));
  if (watcher.ready == nullptr) return pooling;
  pooling.job =
      pooler.start(request, [watcher, result = pooling.result](PoolingOutput output, std::string error) {
        *result = {std::move(output), std::move(error)};
        watcher.ready->push(watcher.key);
      });
  return pooling;
}

void Model::load_adapter(const std::string& name, const std::string& source) const {
  const std::shared_ptr<LLM> llm = loaded();
  llm::LoraRegistry* adapters = llm->impl().loras();
  if (adapters == nullptr) throw ConfigError("lora_request needs LLM(..., enable_lora=True)");
  adapters->load(name, source, true);
}

void Model::reset_prefix_cache() const { loaded()->impl().engine().reset_prefix_cache(); }

std::string Model::scrape_metrics() const {
  const std::shared_ptr<LLM> llm = loaded();
  const llm::KvCacheInfo& cache = llm->impl().kv_cache();
  return metrics_->scrape(llm->impl().engine().stats(), {.block_size = cache.block_size,
                                                         .blocks = cache.num_blocks,
                                                         .prefix_caching = cache.enable_prefix_caching,
                                                         .max_model_len = llm->max_model_len()});
}

void check_sampling(const std::string& body) {
  const api::json::value value = api::parse_object(body, "the sampling parameters");
  llm::validate(read_request(api::Field(value)).sampling);
}

}  // namespace sluice::python
