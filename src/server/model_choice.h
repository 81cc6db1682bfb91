// Which of a server's models a request is for.
#pragma once

#include "server/routes.h"

namespace sluice::server {

// The one that the body's or the query's `model` names, or else the first that serves the route. It leaves
// the body as it is. Throws RequestError.
Serving& choose_model(const Models& models, const Route& route, const HttpRequest& request);

// For a control route: the one that the query's `model` names, or else all. Throws RequestError.
std::vector<Serving*> controlled_models(const RouteContext& http);

}  // namespace sluice::server
