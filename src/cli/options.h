// Settings, as each layer takes them.
#pragma once

#include <string>
#include <vector>

#include "backends/backends.h"
#include "chat/processor.h"
#include "cli/settings.h"
#include "server/app.h"
#include "server/http_server.h"

namespace sluice::cli {

std::vector<std::string> model_names(const Settings& settings);

server::HttpOptions http_options(const Settings& settings);
server::Options app_options(const Settings& settings);
chat::Options chat_options(const Settings& settings);
Precision backend_options(const Settings& settings);
// The process's one pool.
std::shared_ptr<ThreadPool> compute_threads(const Settings& settings);
// All but what only the loaded model can tell. `checkpoint_config` is its generation_config.json, or empty.
service::Options service_options(const Settings& settings, const std::string& checkpoint_config);

}  // namespace sluice::cli
