#include "server/routes.h"

#include "service/adapters.h"
#include "service/pooler.h"

namespace sluice::server {
namespace {

std::optional<std::string_view> match_path(std::string_view pattern, std::string_view path) {
  constexpr std::string_view kHole = "{id}";
  const size_t hole = pattern.find(kHole);
  if (hole == std::string_view::npos)
    return pattern == path ? std::optional(std::string_view()) : std::nullopt;
  const std::string_view after = pattern.substr(hole + kHole.size());
  if (path.size() <= hole + after.size() || !path.starts_with(pattern.substr(0, hole)) ||
      !path.ends_with(after)) {
    return std::nullopt;
  }
  return path.substr(hole, path.size() - hole - after.size());
}

}  // namespace

const std::vector<Route>& all_routes() {
  static const std::vector<Route> routes = [] {
    std::vector<Route> all = inference_routes();
    for (const std::vector<Route>& more :
         {pooling_routes(), speech_routes(), adapter_routes(), operation_routes(), page_routes()})
      all.insert(all.end(), more.begin(), more.end());
    return all;
  }();
  return routes;
}

bool serves(const Serving& serving, const Route& route) {
  const Extras& extras = serving.extras;
  switch (route.needs) {
    case Ability::kGenerate:
      return !extras.pooler && !extras.transcriber;
    case Ability::kPool:
      return extras.pooler != nullptr;
    case Ability::kEmbed:
      return extras.pooler && extras.pooler->can(PoolingTask::kEmbed);
    case Ability::kClassify:
      return extras.pooler && extras.pooler->can(PoolingTask::kClassify);
    case Ability::kScore:
      return extras.pooler && extras.pooler->can(PoolingTask::kScore);
    case Ability::kTranscribe:
      return extras.transcriber != nullptr;
    case Ability::kLoadAdapters:
      return serving.options.adapter_routes && serving.service->options().adapters;
    case Ability::kNone:
      break;
  }
  return true;
}

Match find_route(std::string_view method, std::string_view path) {
  if (method == "HEAD") method = "GET";
  Match match;
  for (const Route& route : all_routes()) {
    const std::optional<std::string_view> id = match_path(route.path, path);
    if (id && route.method == method) return {&route, *id};
    match.other_method = match.other_method || id;
  }
  return match;
}

std::vector<std::string> served_names(const Serving& serving) {
  std::vector<std::string> names = serving.options.model_names;
  if (const auto& adapters = serving.service->options().adapters) {
    for (service::NamedAdapter& adapter : adapters->list()) names.push_back(std::move(adapter.name));
  }
  return names;
}

HttpResponse json_response(api::json::object body) { return {200, api::to_json(std::move(body))}; }

}  // namespace sluice::server
