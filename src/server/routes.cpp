#include "server/routes.h"

#include <fmt/format.h>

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
    for (const std::vector<Route>& more : {pooling_routes(), speech_routes(), adapter_routes(),
                                           operation_routes(), scaling_routes(), page_routes()})
      all.insert(all.end(), more.begin(), more.end());
    return all;
  }();
  return routes;
}

bool serves(const Serving& serving, const Route& route) {
  const llm::AsyncLLM& model = serving.async_llm();
  switch (route.needs) {
    case Capability::kGenerateOrPool:
      return model.generates() || model.pools();
    case Capability::kGenerate:
      return model.generates();
    case Capability::kPool:
      return model.pools();
    case Capability::kEmbed:
      return model.pools() && model.pooler().supports(PoolingTask::kEmbed);
    case Capability::kClassify:
      return model.pools() && model.pooler().supports(PoolingTask::kClassify);
    case Capability::kScore:
      return model.pools() && model.pooler().supports(PoolingTask::kScore);
    case Capability::kTranscribe:
      return model.transcribes();
    case Capability::kLoadAdapters:
      return serving.options().adapter_routes && model.loras() != nullptr;
    case Capability::kNone:
      break;
  }
  return true;
}

api::Failure unserved(const Serving& serving, const Route& route) {
  if (route.needs == Capability::kLoadAdapters)
    return {404, "the adapter routes are off; see --enable-lora and --enable-lora-routes"};
  std::vector<std::string_view> paths;
  for (const Route& other : all_routes()) {
    const bool is_minor = other.path.find('{') != std::string_view::npos || other.path.ends_with("/render");
    if (other.needs != Capability::kNone && serves(serving, other) && !is_minor) paths.push_back(other.path);
  }
  return {404, fmt::format("the model {} cannot serve {}. It serves {}",
                           serving.options().model_names.front(), route.path, fmt::join(paths, ", "))};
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

HttpResponse json_response(api::json::object body) { return {200, api::to_json(std::move(body))}; }

}  // namespace sluice::server
