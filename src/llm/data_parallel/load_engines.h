// Loads a model once for each data-parallel engine.
#pragma once

#include <filesystem>
#include <functional>

#include "llm/async_llm.h"
#include "llm/loading/load.h"

namespace sluice::llm {

using LoadEngine = std::function<LoadedModel(const EngineArgs&, const Hooks&)>;

// Lowers the number of engines until the host has memory for their copies of the model, and logs that.
EngineArgs with_engines_that_fit(EngineArgs args);

// The result's engine is a DataParallelClient, which keeps `load` to add engines with. Its image encoder and
// its adapters are the first engine's.
LoadedModel load_engines(const EngineArgs& args, const std::filesystem::path& location, Hooks hooks,
                         const LoadEngine& load);

}  // namespace sluice::llm
