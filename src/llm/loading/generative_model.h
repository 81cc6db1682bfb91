// Loads a model that generates text, with its draft model, vision encoder and LoRA adapters.
#pragma once

#include <filesystem>

#include "llm/async_llm.h"
#include "llm/loading/load.h"

namespace sluice::llm {

LoadedModel load_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                  const Hooks& hooks);

// See run_worker_rank.
void run_generative_worker(const EngineArgs& args, const std::filesystem::path& location);

}  // namespace sluice::llm
