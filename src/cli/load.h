// Wires the layers together.
#pragma once

#include "cli/serve_flags.h"
#include "server/app.h"

namespace sluice::cli {

// Sets the log's level, and logs the settings that were given and the notes on them.
void log_settings(const Resolved& resolved);

// Loads the model, or the replay script, and opens `app` on it. Throws with one line.
server::Serving& load(const Settings& settings, server::App& app);

}  // namespace sluice::cli
