// The flags of the server, as typed fields.
#pragma once

#include <string>
#include <vector>

#include "cli/settings.h"
#include "server/http_server.h"
#include "server/options.h"

namespace sluice::cli {

std::vector<std::string> model_names(const Settings& settings);

server::HttpOptions http_options(const Settings& settings);
// Throws UsageError.
server::Options app_options(const Settings& settings);

}  // namespace sluice::cli
