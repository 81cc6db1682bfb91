// The keyword arguments of Python's LLM, which are the flags of `sluice serve` with underscores.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cli/flag.h"
#include "sluice/engine_args.h"

namespace sluice::python {

// Each name, with its values as they would be typed after the flag.
using Keywords = std::vector<std::pair<std::string, std::vector<std::string>>>;

// Logs a warning for those that have no effect. Throws ConfigError.
EngineArgs read_keywords(const Keywords& keywords);

// The flags that are not about the HTTP server.
std::vector<cli::Flag> engine_flags();

}  // namespace sluice::python
