// The OpenAPI document: the table of routes, with the schemas of openapi.yaml.
#pragma once

#include <span>

#include "server/routes.h"

namespace sluice::server {

// Throws std::logic_error if any route of the table, listed or not, has no entry in that file.
api::json::object openapi_document(std::span<const Route> listed, const Options& options);

}  // namespace sluice::server
