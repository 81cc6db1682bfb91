// The log's line for each request.
#pragma once

#include "server/http.h"

namespace sluice::server {

// `status` is what the client got, or kClientLeft.
void log_access(const HttpRequest& request, int status);

}  // namespace sluice::server
