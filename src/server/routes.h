// The table of routes. It decides access, and /openapi.json and /docs are written from it.
#pragma once

#include <string_view>
#include <vector>

#include "api/json.h"
#include "server/app.h"

namespace sluice::server {

enum class AccessLevel {
  kAnyone,
  kDocs,     // anyone, unless switched off
  kMonitor,  // anyone, unless metrics need the key
  kUser,     // holders of the key, if there is one
  kControl,  // likewise, and only when switched on
};

// What a route needs of the model.
enum class Capability {
  kNone,
  kGenerateOrPool,
  kGenerate,
  kRender,
  kPool,
  kEmbed,
  kClassify,
  kScore,
  kTranscribe,
  kLoadAdapters
};

enum class Scope {
  kModel,   // it runs once the model that the request names is loaded, and holds a Lease on it
  kServer,  // it loads no model
  kSleep,   // likewise, and it may wait for long, so all such routes share one thread of their own
};

struct RouteContext {
  Serving& serving;
  const Access& access;
  const Route& route;
  HttpRequest& request;
  std::string_view id;  // what stood for {id} in the path
  Models& models;
  Lease lease;  // on `serving`, with Scope::kModel
};

struct Route {
  std::string_view method;
  std::string_view path;
  AccessLevel access_level;
  bool runs_inline;  // on the I/O thread, so that it never waits behind other requests
  HttpResponse (*handle)(const RouteContext&);  // may throw RequestError or Unavailable
  std::string_view summary;
  Capability needs = Capability::kNone;
  Scope scope = Scope::kModel;
};

std::vector<Route> inference_routes();
std::vector<Route> render_routes();
std::vector<Route> derender_routes();
std::vector<Route> abort_routes();
std::vector<Route> pooling_routes();
// /invocations for a pooling model: the route that the body's fields belong to.
HttpResponse invoke_pooling(const RouteContext& http);
std::vector<Route> speech_routes();
std::vector<Route> adapter_routes();
std::vector<Route> operation_routes();
std::vector<Route> scaling_routes();
std::vector<Route> control_routes();
std::vector<Route> page_routes();
const std::vector<Route>& all_routes();
// Gives each Scope::kServer.
std::vector<Route> without_model(std::vector<Route> routes);

// It is true of a model that could not be read, so that a request has it tried again.
bool serves(const Serving& serving, const Route& route);
bool serves(const Models& models, const Route& route);
// The answer to a route that it does not serve.
api::Failure unserved(const Serving& serving, const Route& route);

struct Match {
  const Route* route = nullptr;
  std::string_view id;
  bool other_method = false;  // the path is known
};

Match find_route(std::string_view method, std::string_view path);

// The page at /, which needs no model.
HttpResponse chat_page();

HttpResponse json_response(api::json::object body);

}  // namespace sluice::server
