// Loads a model that generates text, with its draft model, vision encoder and LoRA adapters.
#pragma once

#include <filesystem>

#include "llm/async_llm.h"
#include "llm/loading/load.h"
#include "llm/loading/measurement.h"

namespace sluice::llm {

LoadedModel load_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                  const Hooks& hooks);

// See run_worker_rank.
void run_generative_worker(const EngineArgs& args, const std::filesystem::path& location);

// Throws as load_generative_model does, but downloads and reads no weights.
Measurement measure_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                     models::WeightSource source);

// With no weights and no engine. Of a folder, only the configuration is read.
LoadedModel load_for_rendering(const EngineArgs& args, const std::filesystem::path& location);

}  // namespace sluice::llm
