#include "server/routes.h"

#include <fmt/format.h>

#include <algorithm>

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
         {render_routes(), derender_routes(), abort_routes(), pooling_routes(), speech_routes(),
          adapter_routes(), operation_routes(), control_routes(), scaling_routes(), page_routes()})
      all.insert(all.end(), more.begin(), more.end());
    return all;
  }();
  return routes;
}

std::vector<Route> without_model(std::vector<Route> routes) {
  for (Route& route : routes) route.scope = Scope::kServer;
  return routes;
}

bool serves(const Serving& serving, const Route& route) {
  if (route.needs == Capability::kNone) return true;
  const ModelCard card = serving.card();
  if (route.needs == Capability::kLoadAdapters)
    return serving.options().adapter_routes && card.takes_adapters;
  if (card.tasks.empty()) return true;
  switch (route.needs) {
    case Capability::kGenerateOrPool:
      return !card.has_task("transcription") && !card.has_task("render");
    case Capability::kRender:
      return card.has_task("generate") || card.has_task("render");
    case Capability::kGenerate:
      return card.has_task("generate");
    case Capability::kPool:
      return !card.has_task("generate") && !card.has_task("transcription") && !card.has_task("render");
    case Capability::kEmbed:
      return card.has_task("embed");
    case Capability::kClassify:
      return card.has_task("classify");
    case Capability::kScore:
      return card.has_task("score");
    case Capability::kTranscribe:
      return card.has_task("transcription");
    case Capability::kLoadAdapters:
    case Capability::kNone:
      break;
  }
  return true;
}

bool serves(const Models& models, const Route& route) {
  return std::ranges::any_of(models.all(), [&](const auto& model) { return serves(*model, route); });
}

api::Failure unserved(const Serving& serving, const Route& route) {
  if (route.needs == Capability::kLoadAdapters)
    return {404, "the adapter routes are off; see --enable-lora and --enable-lora-routes"};
  std::vector<std::string_view> paths;
  for (const Route& other : all_routes()) {
    const bool is_minor =
        other.path.find('{') != std::string_view::npos ||
        (other.path.find("render") != std::string_view::npos && !serving.card().has_task("render"));
    if (other.needs != Capability::kNone && serves(serving, other) && !is_minor) paths.push_back(other.path);
  }
  return {404, fmt::format("the model {} cannot serve {}. It serves {}", serving.name(), route.path,
                           fmt::join(paths, ", "))};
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
