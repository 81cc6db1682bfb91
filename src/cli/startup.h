// What the commands that load a model do first.
#pragma once

#include "cli/serve_flags.h"
#include "server/serving.h"

namespace sluice::cli {

// Sets the log's level, and logs the settings that were given and the notes on them.
void log_settings(const Resolved& resolved);

// The model that the flags describe, which publishes its KV cache events if they ask for that.
server::ModelSpec model_spec(const Settings& settings);

// Whether the process runs under Docker, Podman, Kubernetes or systemd-nspawn.
bool is_in_container();

// Lets SIGINT and SIGTERM end the process even as PID 1, to which the kernel gives no default action.
void exit_on_stop_signals();

}  // namespace sluice::cli
