// From the user's speculative config to the engine's settings.
#pragma once

#include "engine/options.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

engine::SpeculationOptions speculation_options(const SpeculativeConfig& config, const SchedulerHints& hints);

}  // namespace sluice::llm
