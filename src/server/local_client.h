// Requests to the routes from inside the process, for commands that need no socket.
#pragma once

#include <string>

#include "server/app.h"

namespace sluice::server {

// Waits for the whole body. Several threads may call it at once. Access is not checked.
HttpResponse post_locally(App& app, std::string path, std::string body);

}  // namespace sluice::server
