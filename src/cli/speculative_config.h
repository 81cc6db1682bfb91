// Reads --speculative-config and --no-speculation.
#pragma once

#include "cli/settings.h"
#include "sluice/engine_args.h"

namespace sluice::cli {

// Logs what has no effect.
SpeculativeConfig speculative_config(const Settings& settings);

}  // namespace sluice::cli
