// Loads pooling and speech models. They run on the CPU backend.
#pragma once

#include <filesystem>

#include "llm/async_llm.h"

namespace sluice::llm {

LoadedModel load_pooling_model(const EngineArgs& args, const std::filesystem::path& location);
LoadedModel load_speech_model(const EngineArgs& args, const std::filesystem::path& location);

}  // namespace sluice::llm
