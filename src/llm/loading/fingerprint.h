// Names a model by its content, for the keys of the disk cache.
#pragma once

#include <filesystem>
#include <string>

#include "executor/backend.h"
#include "models/model.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// A hash of the model's files, and of the settings that decide what it computes from them. The files' paths
// and dates do not count, and the context length only where it changes RoPE. It reads every weight.
std::string content_fingerprint(const EngineArgs& args, const std::filesystem::path& location,
                                const models::Model& model, const Backend& backend);

}  // namespace sluice::llm
