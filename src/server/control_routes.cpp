// The routes that pause the server, put it to sleep and empty its caches.
#include <algorithm>

#include "api/query.h"
#include "server/model_choice.h"

namespace sluice::server {
namespace {

namespace json = api::json;

engine::PauseMode pause_mode(const api::Query& query) {
  const std::string_view mode = query["mode"].one_of({"abort", "wait", "keep"});
  return mode == "keep"   ? engine::PauseMode::kKeep
         : mode == "wait" ? engine::PauseMode::kWait
                          : engine::PauseMode::kAbort;
}

HttpResponse pause(const RouteContext& http) {
  const api::Query query(http.request.query);
  const engine::PauseMode mode = pause_mode(query);
  const bool clears_cache = query.boolean("clear_cache").value_or(true);
  for (Serving* model : controlled_models(http)) http.models.pool().pause(*model, mode, clears_cache);
  return json_response({{"status", "paused"}});
}

HttpResponse sleep(const RouteContext& http) {
  const api::Query query(http.request.query);
  const int level = query.integer("level", 0, 2).value_or(1);
  const engine::PauseMode mode = pause_mode(query);
  for (Serving* model : controlled_models(http)) {
    if (level > 0) model->sleeping_tags = {"kv_cache", "weights"};
    http.models.pool().sleep(*model, level, mode);
  }
  // Programs may depend on these words of /pause and /resume, though vLLM says "sleeping" and "awake".
  return json_response({{"status", "paused"}, {"level", level}});
}

// One model's failure does not keep the others asleep.
void wake(const RouteContext& http, const std::vector<Serving*>& models) {
  std::string failure;
  for (Serving* model : models) {
    try {
      http.models.pool().wake(*model);
      model->sleeping_tags.clear();
    } catch (const Unavailable& error) {
      failure = error.what();
    }
  }
  if (!failure.empty()) throw Unavailable(failure);
}

HttpResponse resume(const RouteContext& http) {
  wake(http, controlled_models(http));
  return json_response({{"status", "resumed"}});
}

// The parameter may be repeated, and Query keeps only the last.
json::array tags_of(std::string_view query) {
  json::array tags;
  while (!query.empty()) {
    const std::string_view parameter = query.substr(0, query.find('&'));
    query.remove_prefix(std::min(query.size(), parameter.size() + 1));
    const api::Query one(parameter);
    if (one["tags"]) tags.emplace_back(one["tags"].one_of({"weights", "kv_cache", "scheduling"}));
  }
  return tags;
}

// vLLM's trainers wake the weights and the cache in two calls. Nothing can run in between, so both are loaded
// at the second.
HttpResponse wake_up(const RouteContext& http) {
  const json::array tags = tags_of(http.request.query);
  std::vector<Serving*> models = controlled_models(http);
  for (Serving* model : models) {
    for (const json::value& tag : tags) model->sleeping_tags.erase(std::string(tag.get_string()));
  }
  const size_t still_asleep = std::erase_if(
      models, [&](const Serving* model) { return !tags.empty() && !model->sleeping_tags.empty(); });
  wake(http, models);
  return json_response({{"status", still_asleep > 0 ? "paused" : "resumed"},
                        {"tags", tags.empty() ? json::value() : json::value(tags)}});
}

HttpResponse is_paused(const RouteContext& http) {
  const bool paused =
      std::ranges::all_of(controlled_models(http), [](const Serving* model) { return model->paused.load(); });
  return json_response({{http.route.path.substr(1), paused}});
}

HttpResponse reset_prefix_cache(const RouteContext& http) {
  bool success = true;
  for (Serving* model : controlled_models(http)) {
    if (const Lease held = http.models.pool().lease_if_loaded(*model)) {
      model->async_llm().engine().reset_prefix_cache();
    } else if (model->card().has_disk_cache) {
      success = false;  // only a loaded model knows which files are its own
    }
  }
  return json_response({{"success", success}});
}

}  // namespace

std::vector<Route> control_routes() {
  const auto route = [](std::string_view method, std::string_view path,
                        HttpResponse (*handle)(const RouteContext&), Scope scope, std::string_view summary) {
    return Route{method, path,    AccessLevel::kControl, method == "GET",
                 handle, summary, Capability::kNone,     scope};
  };
  using enum Scope;
  return {
      route("POST", "/pause", pause, kServer,
            "Stop generating; ?mode=abort, wait or keep, and ?clear_cache=false"),
      route("POST", "/resume", resume, kSleep, "Go on after /pause or /sleep"),
      route("GET", "/is_paused", is_paused, kServer, "Whether the server is paused or asleep"),
      route("POST", "/sleep", sleep, kSleep, "Free the weights and the KV cache; ?level=0 only pauses"),
      route("POST", "/wake_up", wake_up, kSleep, "Load them again, and go on"),
      route("GET", "/is_sleeping", is_paused, kServer, "The same as /is_paused"),
      route("POST", "/reset_prefix_cache", reset_prefix_cache, kServer, "Forget every cached prefix"),
  };
}

}  // namespace sluice::server
