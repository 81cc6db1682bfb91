#include "server/model_choice.h"

#include <algorithm>

#include "api/form.h"
#include "api/query.h"

namespace sluice::server {
namespace {

std::string named_model(const Route& route, const HttpRequest& request) {
  std::string name;
  if (route.needs == Capability::kTranscribe) {
    for (const api::FormPart& part : api::parse_form(request.header("content-type"), request.body)) {
      if (part.name == "model") name = part.content;
    }
  } else if (!request.body.empty()) {
    const api::json::value body = api::parse_object(request.body, "the body");
    name = api::Field(body)["model"].text();
  }
  return name.empty() ? std::string(api::Query(request.query)["model"].text()) : name;
}

// A model that could not be read may serve anything, so it comes last.
Serving& default_model(const Models& models, const Route& route) {
  for (const bool must_be_known : {true, false}) {
    for (const std::unique_ptr<Serving>& model : models.all()) {
      if (serves(*model, route) && !(must_be_known && model->card().tasks.empty())) return *model;
    }
  }
  return models.front();
}

}  // namespace

Serving& choose_model(const Models& models, const Route& route, const HttpRequest& request) {
  // Its route checks the name, and so the body is parsed only once.
  if (models.all().size() == 1) return models.front();
  const std::string name = route.scope == Scope::kModel ? named_model(route, request) : "";
  if (Serving* named = models.find(name)) return *named;
  Serving& fallback = default_model(models, route);
  if (name.empty() || fallback.options().any_model_name) return fallback;
  throw unknown_model(name, models.served_names());
}

std::vector<Serving*> controlled_models(const RouteContext& http) {
  const std::string name(api::Query(http.request.query)["model"].text());
  if (Serving* named = http.models.find(name)) return {named};
  if (!name.empty()) throw unknown_model(name, http.models.served_names());
  std::vector<Serving*> all;
  for (const std::unique_ptr<Serving>& model : http.models.all()) all.push_back(model.get());
  return all;
}

}  // namespace sluice::server
