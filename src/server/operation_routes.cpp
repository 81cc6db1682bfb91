// The routes that report on the server or control it.
#include <fmt/chrono.h>

#include <algorithm>

#include "api/query.h"
#include "server/routes.h"
#include "service/adapters.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

namespace json = api::json;

// Far above the slowest honest step, so that a busy server is not taken for a hung one.
constexpr double kStalledSeconds = 600;

service::Runner& runner(const Exchange& exchange) { return exchange.serving.service->runner(); }

HttpResponse health(const Exchange& exchange) {
  // An engine that has taken a pause is idle, not stalled. One that is stuck has only been asked to.
  if (runner(exchange).stats().seconds_stalled > kStalledSeconds)
    throw Unavailable("the engine has stopped advancing");
  return {};
}

HttpResponse version(const Exchange& /*exchange*/) { return json_response({{"version", SLUICE_VERSION}}); }

HttpResponse metrics(const Exchange& exchange) {
  return {200, exchange.serving.metrics->scrape(runner(exchange).stats()),
          "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse load(const Exchange& exchange) {
  return json_response({{"server_load", exchange.serving.service->open_sequences()}});
}

// With OpenAI's members, vLLM's and Anthropic's.
json::object model_card(const Serving& serving, const std::string& name) {
  static const int64_t created = api::unix_seconds();
  const auto& adapters = serving.service->options().adapters;
  const std::vector known = adapters ? adapters->list() : std::vector<service::NamedAdapter>();
  const auto adapter = std::ranges::find(known, name, &service::NamedAdapter::name);
  const bool is_adapter = adapter != known.end();
  return {{"id", name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "sluice"},
          {"root", is_adapter ? adapter->source : serving.options.model_root},
          {"parent", is_adapter ? json::value(serving.options.model_names.front()) : json::value()},
          {"max_model_len", serving.service->options().max_model_len},
          {"permission", json::array()},
          {"type", "model"},
          {"display_name", name},
          {"created_at", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(created))},
          {"lifecycle", "active"},
          {"max_input_tokens", serving.service->options().max_model_len}};
}

HttpResponse list_models(const Exchange& exchange) {
  json::array cards;
  const std::vector<std::string> names = served_names(exchange.serving);
  for (const std::string& name : names) cards.push_back(model_card(exchange.serving, name));
  return json_response({{"object", "list"},
                        {"data", std::move(cards)},
                        {"first_id", names.front()},
                        {"last_id", names.back()},
                        {"has_more", false}});
}

HttpResponse get_model(const Exchange& exchange) {
  const Options& options = exchange.serving.options;
  const std::string name = api::percent_decoded(exchange.id);
  if (!options.any_model_name && std::ranges::count(served_names(exchange.serving), name) == 0) {
    throw RequestError("model", fmt::format("The model {} does not exist.", api::excerpt(name)),
                       ErrorKind::kNotFound);
  }
  return json_response(model_card(exchange.serving, name));
}

HttpResponse tokenizer_info(const Exchange& exchange) {
  const service::Service& service = *exchange.serving.service;
  json::object info{{"tokenizer_class", "PreTrainedTokenizerFast"},
                    {"model_max_length", service.options().max_model_len},
                    {"chat_template", service.processor().chat_template()},
                    {"dialect", service.processor().dialect_name()}};
  for (const auto& [role, token] : service.options().special_tokens) info[role] = token;
  return json_response(std::move(info));
}

HttpResponse pause(const Exchange& exchange) {
  const api::Query query(exchange.request.query);
  const std::string_view mode = query["mode"].one_of({"abort", "wait", "keep"});
  const bool clears_cache = query.boolean("clear_cache").value_or(true);
  exchange.serving.refusing = mode != "keep";
  runner(exchange).pause(mode == "keep"   ? engine::PauseMode::kKeep
                         : mode == "wait" ? engine::PauseMode::kWait
                                          : engine::PauseMode::kAbort);
  if (clears_cache) runner(exchange).reset_prefix_cache();
  return json_response({{"status", "paused"}});
}

HttpResponse resume(const Exchange& exchange) {
  runner(exchange).unpause();
  exchange.serving.refusing = false;
  return json_response({{"status", "resumed"}});
}

HttpResponse is_paused(const Exchange& exchange) {
  return json_response({{exchange.route.path.substr(1), runner(exchange).stats().paused}});
}

HttpResponse reset_prefix_cache(const Exchange& exchange) {
  runner(exchange).reset_prefix_cache();
  return json_response({{"success", true}});
}

HttpResponse is_scaling(const Exchange& /*exchange*/) {
  return json_response({{"is_scaling_elastic_ep", false},
                        {"phase", "idle"},
                        {"epoch", nullptr},
                        {"error", nullptr},
                        {"requested_data_parallel_size", nullptr}});
}

HttpResponse scale(const Exchange& /*exchange*/) {
  throw RequestError("new_data_parallel_size",
                     "sluice has no expert parallelism to scale; run more replicas behind a router, as "
                     "docs/replicas.md shows");
}

}  // namespace

std::vector<Route> operation_routes() {
  using enum Audience;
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
      {"POST", "/is_scaling_elastic_ep", kUser, true, is_scaling, "Always false"},
      {"POST", "/scale_elastic_ep", kUser, true, scale, "Always refused"},
  };
}

}  // namespace sluice::server
