// The flags of a model and its engine, as typed fields. Nothing below the command line reads a flag.
#pragma once

#include "cli/settings.h"
#include "sluice/engine_args.h"

namespace sluice::cli {

// Throws, naming the flag, for a fault inside a JSON value or a list.
EngineArgs engine_args(const Settings& settings);

// Only what `sluice download` has flags for: the model, and how to reach the hub.
ModelConfig model_source(const Settings& settings);

}  // namespace sluice::cli
