// The checks of EngineArgs that need no model.
#pragma once

#include "sluice/engine_args.h"

namespace sluice::llm {

// Throws ConfigError, naming the field and the value.
void validate(const EngineArgs& args);

}  // namespace sluice::llm
