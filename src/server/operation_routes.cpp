// The routes that report on the server.
#include <fmt/chrono.h>

#include <algorithm>

#include "api/query.h"
#include "server/routes.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

namespace json = api::json;

HttpResponse health(const RouteContext& http) {
  if (http.models.is_stalled()) throw Unavailable("the engine has stopped advancing");
  return {};
}

HttpResponse version(const RouteContext& /*http*/) { return json_response({{"version", SLUICE_VERSION}}); }

HttpResponse metrics(const RouteContext& http) {
  return {200, http.models.scrape(), "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse load(const RouteContext& http) {
  return json_response({{"server_load", http.models.open_sequences()}});
}

// With OpenAI's members, vLLM's and Anthropic's. `adapter` may be null.
json::object model_card(const RouteContext& http, const Serving& model, const std::string& name,
                        const LoraModule* adapter) {
  static const int64_t created = api::unix_seconds();
  const ModelCard card = model.card();
  json::array modalities;
  modalities.emplace_back(card.has_task("transcription") ? "audio" : "text");
  if (card.takes_images) modalities.emplace_back("image");
  return {{"id", name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "sluice"},
          {"root", adapter != nullptr ? adapter->path : card.root},
          {"parent", adapter != nullptr ? json::value(model.name()) : json::value()},
          {"max_model_len", card.max_model_len},
          {"supported_tasks", json::array(card.tasks.begin(), card.tasks.end())},
          {"input_modalities", std::move(modalities)},
          {"status", http.models.pool().residency(model).status},
          {"permission", json::array()},
          {"type", "model"},
          {"display_name", name},
          {"created_at", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(created))},
          {"lifecycle", "active"},
          {"max_input_tokens", card.max_model_len}};
}

HttpResponse list_models(const RouteContext& http) {
  json::array cards;
  for (const std::unique_ptr<Serving>& model : http.models.all()) {
    for (const std::string& name : model->options().model_names)
      cards.push_back(model_card(http, *model, name, nullptr));
    for (const LoraModule& adapter : model->adapter_list())
      cards.push_back(model_card(http, *model, adapter.name, &adapter));
  }
  json::value first = cards.front().at("id");
  json::value last = cards.back().at("id");
  return json_response({{"object", "list"},
                        {"data", std::move(cards)},
                        {"first_id", std::move(first)},
                        {"last_id", std::move(last)},
                        {"has_more", false}});
}

HttpResponse get_model(const RouteContext& http) {
  const std::string name = api::percent_decoded(http.id);
  const Serving* named = http.models.find(name);
  if (named == nullptr && !http.serving.options().any_model_name) {
    throw RequestError("model", fmt::format("The model {} does not exist.", api::excerpt(name)),
                       ErrorKind::kNotFound);
  }
  const Serving& model = named != nullptr ? *named : http.serving;
  const std::vector<LoraModule> adapters = model.adapter_list();
  const auto adapter = std::ranges::find(adapters, name, &LoraModule::name);
  return json_response(model_card(http, model, name, adapter != adapters.end() ? &*adapter : nullptr));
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

}  // namespace

std::vector<Route> operation_routes() {
  using enum AccessLevel;
  std::vector<Route> routes = without_model({
      {"GET", "/health", kAnyone, true, health, "200 when ready; 503 while loading, draining or stalled"},
      {"GET", "/ping", kAnyone, true, health, "The same as /health"},
      {"POST", "/ping", kAnyone, true, health, "The same as /health"},
      {"GET", "/version", kAnyone, true, version, "The program's version"},
      {"GET", "/metrics", kMonitor, true, metrics, "Prometheus metrics"},
      {"GET", "/load", kMonitor, true, load, "How many sequences are running or waiting"},
      {"GET", "/v1/models", kUser, true, list_models, "The names that requests may give as `model`"},
      {"GET", "/v1/models/{id}", kUser, true, get_model, "One of those names"},
  });
  routes.push_back(
      {"GET", "/tokenizer_info", kUser, true, tokenizer_info, "The special tokens and the chat template"});
  return routes;
}

}  // namespace sluice::server
