// The routes that change the number of data-parallel engines, under vLLM's names.
#include <fmt/core.h>

#include "api/field.h"
#include "base/log.h"
#include "llm/data_parallel/data_parallel_client.h"
#include "server/model_choice.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

namespace json = api::json;

constexpr int kDefaultDrainSeconds = 120;
constexpr int kMaxDrainSeconds = 86400;
constexpr int kMaxEngines = 1024;

// Null if the model has one engine for good.
llm::DataParallelClient* engines_of(const Serving& model) {
  return dynamic_cast<llm::DataParallelClient*>(&model.async_llm().engine());
}

// Autoscalers poll it, so it neither loads a model nor fails while one sleeps.
HttpResponse is_scaling(const RouteContext& http) {
  const Serving& model = *controlled_models(http).front();
  const Lease held = http.models.pool().lease_if_loaded(model);
  const llm::DataParallelClient* client = held ? engines_of(model) : nullptr;
  const auto [engines, requested] = client != nullptr ? client->status() : llm::DataParallelClient::Status();
  json::array listed;
  for (const llm::DataParallelClient::EngineInfo& engine : engines) {
    listed.push_back(json::object{{"placement", engine.placement},
                                  {"open_sequences", engine.open_sequences},
                                  {"total_sequences", engine.total_sequences}});
  }
  return json_response({{"is_scaling_elastic_ep", requested.has_value()},
                        {"phase", requested ? "committing" : "idle"},
                        {"epoch", nullptr},
                        {"error", nullptr},
                        {"requested_data_parallel_size", requested ? json::value(*requested) : nullptr},
                        {"data_parallel_size", client != nullptr ? engines.size() : 1},
                        {"engines", std::move(listed)}});
}

HttpResponse scale(const RouteContext& http) {
  const json::value value = api::parse_object(http.request.body, "the body");
  const api::Field body(value);
  const ParallelConfig& config = http.serving.async_llm().args().parallel;
  const int size = *body["new_data_parallel_size"].required().integer(
      1, config.elastic_ep_max_dp_size.value_or(kMaxEngines));
  const int seconds = body["drain_timeout"].integer(1, kMaxDrainSeconds).value_or(kDefaultDrainSeconds);
  llm::DataParallelClient* client = engines_of(http.serving);
  if (client == nullptr || !config.enable_elastic_ep) {
    throw RequestError("new_data_parallel_size",
                       "the number of engines is fixed; start the server with --enable-elastic-ep, or run "
                       "more replicas behind a router");
  }
  const llm::Placements placed = client->scale(size, seconds);
  std::string message = fmt::format("Scaled to {} data parallel engines", placed.engines.size());
  if (!placed.note.empty()) message += ": " + placed.note;
  log::info(message);
  return json_response({{"message", message}});
}

}  // namespace

std::vector<Route> scaling_routes() {
  return {
      {"POST", "/is_scaling_elastic_ep", AccessLevel::kUser, true, is_scaling,
       "The data-parallel engines, and whether their number is changing", Capability::kNone, Scope::kServer},
      {"POST", "/scale_elastic_ep", AccessLevel::kUser, false, scale,
       "Change the number of data-parallel engines; needs --enable-elastic-ep"},
  };
}

}  // namespace sluice::server
