// Presents a GGUF file in transformers' words, so that a family builds from either.
#pragma once

#include <memory>

#include "checkpoint/gguf.h"
#include "models/config.h"
#include "models/weights.h"

namespace sluice::models {

// The settings that families have in common, beside the file's own keys without their architecture.
Config gguf_config(const checkpoint::GgufFile& file);

// The result refers to `file`; the matrices that it gives do not.
std::unique_ptr<Weights> gguf_weights(const checkpoint::GgufFile& file);

}  // namespace sluice::models
