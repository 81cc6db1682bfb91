// --weight-cache-dir, for the checkpoints of one LLM.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "executor/backend.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// The paths, sizes and dates of a checkpoint's files, to be taken before they are opened. Empty if the
// settings ask for no weight cache.
std::string weight_cache_stamp(const EngineArgs& args, const std::filesystem::path& location);

// Gives the backend the cache that the settings ask for, if any. `locations` are all the checkpoints whose
// weights it will compile, and `stamp` is that of the first. A cache that fails only logs a warning.
void use_weight_cache(Backend& backend, const EngineArgs& args, std::vector<std::filesystem::path> locations,
                      const std::string& stamp);

}  // namespace sluice::llm
