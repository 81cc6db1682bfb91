// What the commands that load a model do first.
#pragma once

#include "cli/serve_flags.h"
#include "server/serving.h"

namespace sluice::cli {

// Sets the log's level, and logs the settings that were given and the notes on them.
void log_settings(const Resolved& resolved);

// Loads the model that the flags describe, and publishes its KV cache events if they ask for that.
server::LoadModel model_loader(const Settings& settings);

// Lets SIGINT and SIGTERM end the process even as PID 1, to which the kernel gives no default action.
void exit_on_stop_signals();

}  // namespace sluice::cli
