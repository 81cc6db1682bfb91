// The files in which sentence-transformers says what follows a model.
#pragma once

#include <filesystem>

#include "models/pooling.h"

namespace sluice::models {

// Sets the length and letter case from whichever of the files `folder` has.
void read_sentence_settings(const std::filesystem::path& folder, PoolingRules& rules);

// Sets the reductions, the head and the finish of an embedder. Does nothing without a modules.json.
void read_sentence_modules(const std::filesystem::path& folder, PoolingModel& model);

}  // namespace sluice::models
