// Names a model by its content, for the keys of the disk cache.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "engine/kv_cache/digest.h"
#include "executor/backend.h"
#include "models/model.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// The configs and weights of a folder, or the parts of a GGUF file.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& location, bool has_weights,
                                                    bool has_vision);

// Reads it on all cores.
engine::Digest hash_file(const std::filesystem::path& file);

// A hash of the model's files, and of the settings that decide what it computes from them. The files' paths
// and dates do not count, and the context length only where it changes RoPE. It reads every weight.
std::string content_fingerprint(const EngineArgs& args, const std::filesystem::path& location,
                                const models::Model& model, const Backend& backend);

}  // namespace sluice::llm
