// The routes that report on the server or control it.
#include <fmt/chrono.h>

#include <algorithm>

#include "api/query.h"
#include "llm/lora/registry.h"
#include "server/routes.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

namespace json = api::json;

// Far above the slowest real step, so that a busy server is not taken for a hung one.
constexpr double kStalledSeconds = 600;

llm::EngineClient& engine_of(const RouteContext& http) { return http.serving.async_llm().engine(); }

HttpResponse health(const RouteContext& http) {
  // A paused engine counts as idle, not stalled. A stuck one never takes the pause, and so still fails.
  if (engine_of(http).stats().seconds_stalled > kStalledSeconds)
    throw Unavailable("the engine has stopped advancing");
  return {};
}

HttpResponse version(const RouteContext& /*http*/) { return json_response({{"version", SLUICE_VERSION}}); }

HttpResponse metrics(const RouteContext& http) {
  const llm::KvCacheInfo& cache = http.serving.async_llm().kv_cache();
  CacheInfo info{cache.block_size, cache.num_blocks, cache.enable_prefix_caching,
                 cache.block_size > 0 ? http.serving.options().cache_dtype : ""};
  const llm::AsyncLLM& model = http.serving.async_llm();
  if (const llm::ImageProcessor* images = model.inputs().images()) {
    info.image_queries = images->cache_queries();
    info.image_hits = images->cache_hits();
  }
  // A batch may hold every loaded adapter.
  if (model.loras() != nullptr) info.max_loras = std::max<int>(std::ssize(model.loras()->list()), 1);
  return {200, http.serving.metrics().scrape(engine_of(http).stats(), info),
          "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse load(const RouteContext& http) {
  return json_response({{"server_load", http.serving.async_llm().queue().size()}});
}

// With OpenAI's members, vLLM's and Anthropic's.
json::object model_card(const Serving& serving, const std::string& name) {
  static const int64_t created = api::unix_seconds();
  const llm::LoraRegistry* adapters = serving.async_llm().loras();
  const std::vector known = adapters != nullptr ? adapters->list() : std::vector<llm::LoraAdapter>();
  const auto adapter = std::ranges::find(known, name, &llm::LoraAdapter::name);
  const bool is_adapter = adapter != known.end();
  const std::vector<std::string> tasks = serving.async_llm().supported_tasks();
  json::array modalities;
  modalities.emplace_back(serving.async_llm().transcribes() ? "audio" : "text");
  if (serving.async_llm().inputs().images() != nullptr) modalities.emplace_back("image");
  return {{"id", name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "sluice"},
          {"root", is_adapter ? adapter->source : serving.async_llm().args().model.model},
          {"parent", is_adapter ? json::value(serving.options().model_names.front()) : json::value()},
          {"max_model_len", serving.async_llm().inputs().max_model_len()},
          {"supported_tasks", json::array(tasks.begin(), tasks.end())},
          {"input_modalities", std::move(modalities)},
          {"permission", json::array()},
          {"type", "model"},
          {"display_name", name},
          {"created_at", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(created))},
          {"lifecycle", "active"},
          {"max_input_tokens", serving.async_llm().inputs().max_model_len()}};
}

HttpResponse list_models(const RouteContext& http) {
  json::array cards;
  const std::vector<std::string> names = http.serving.served_names();
  for (const std::string& name : names) cards.push_back(model_card(http.serving, name));
  return json_response({{"object", "list"},
                        {"data", std::move(cards)},
                        {"first_id", names.front()},
                        {"last_id", names.back()},
                        {"has_more", false}});
}

HttpResponse get_model(const RouteContext& http) {
  const Options& options = http.serving.options();
  const std::string name = api::percent_decoded(http.id);
  if (!options.any_model_name && std::ranges::count(http.serving.served_names(), name) == 0) {
    throw RequestError("model", fmt::format("The model {} does not exist.", api::excerpt(name)),
                       ErrorKind::kNotFound);
  }
  return json_response(model_card(http.serving, name));
}

HttpResponse tokenizer_info(const RouteContext& http) {
  const llm::AsyncLLM& model = http.serving.async_llm();
  json::object info{{"tokenizer_class", "PreTrainedTokenizerFast"},
                    {"model_max_length", model.inputs().max_model_len()},
                    {"chat_template", model.inputs().chat().chat_template()},
                    {"dialect", model.inputs().chat().dialect_name()}};
  for (const auto& [role, token] : model.special_tokens()) info[role] = token;
  return json_response(std::move(info));
}

HttpResponse pause(const RouteContext& http) {
  const api::Query query(http.request.query);
  const std::string_view mode = query["mode"].one_of({"abort", "wait", "keep"});
  const bool clears_cache = query.boolean("clear_cache").value_or(true);
  http.serving.refusing = mode != "keep";
  engine_of(http).pause(mode == "keep"   ? engine::PauseMode::kKeep
                        : mode == "wait" ? engine::PauseMode::kWait
                                         : engine::PauseMode::kAbort);
  if (clears_cache) engine_of(http).reset_prefix_cache_in_memory();
  return json_response({{"status", "paused"}});
}

HttpResponse resume(const RouteContext& http) {
  engine_of(http).unpause();
  http.serving.refusing = false;
  return json_response({{"status", "resumed"}});
}

HttpResponse is_paused(const RouteContext& http) {
  return json_response({{http.route.path.substr(1), engine_of(http).stats().paused}});
}

HttpResponse reset_prefix_cache(const RouteContext& http) {
  engine_of(http).reset_prefix_cache();
  return json_response({{"success", true}});
}

}  // namespace

std::vector<Route> operation_routes() {
  using enum AccessLevel;
  return {
      {"GET", "/health", kAnyone, true, health, "200 when ready; 503 while loading, draining or stalled"},
      {"GET", "/ping", kAnyone, true, health, "The same as /health"},
      {"POST", "/ping", kAnyone, true, health, "The same as /health"},
      {"GET", "/version", kAnyone, true, version, "The program's version"},
      {"GET", "/metrics", kMonitor, true, metrics, "Prometheus metrics"},
      {"GET", "/load", kMonitor, true, load, "How many sequences are running or waiting"},
      {"GET", "/v1/models", kUser, true, list_models, "The names that the model is served under"},
      {"GET", "/v1/models/{id}", kUser, true, get_model, "One of those names"},
      {"GET", "/tokenizer_info", kUser, true, tokenizer_info, "The special tokens and the chat template"},
      {"POST", "/pause", kControl, false, pause,
       "Stop generating; ?mode=abort, wait or keep, and ?clear_cache=false"},
      {"POST", "/resume", kControl, true, resume, "Go on after /pause"},
      {"GET", "/is_paused", kControl, true, is_paused, "Whether the server is paused"},
      {"POST", "/sleep", kControl, false, pause, "The same as /pause: the weights stay in memory"},
      {"POST", "/wake_up", kControl, true, resume, "The same as /resume"},
      {"GET", "/is_sleeping", kControl, true, is_paused, "The same as /is_paused"},
      {"POST", "/reset_prefix_cache", kControl, false, reset_prefix_cache, "Forget every cached prefix"},
  };
}

}  // namespace sluice::server
