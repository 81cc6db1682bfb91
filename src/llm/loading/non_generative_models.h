// Loads pooling and speech models. They run on the CPU backend.
#pragma once

#include <filesystem>
#include <functional>

#include "llm/async_llm.h"
#include "llm/loading/measurement.h"

namespace sluice::llm {

using FindToken = std::function<std::optional<int>(const std::string& text)>;

LoadedModel load_pooling_model(const EngineArgs& args, const std::filesystem::path& location,
                               const FindToken& find_token);
LoadedModel load_speech_model(const EngineArgs& args, const std::filesystem::path& location);

// Throws as those do, but reads no weights.
Measurement measure_non_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                         models::WeightSource source, models::RunnerType runner);

}  // namespace sluice::llm
