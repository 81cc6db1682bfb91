// Maps a GGUF file to transformers' config keys and tensor names, so that a family builds from either format.
#pragma once

#include <memory>

#include "checkpoint/gguf.h"
#include "models/config.h"
#include "models/weights.h"

namespace sluice::models {

// Translates the keys that all families share. The GGUF keys are kept too, without their architecture prefix.
Config gguf_config(const checkpoint::GgufFile& file);

// The result refers to `file`; the matrices that it returns may outlive it.
std::unique_ptr<Weights> gguf_weights(const checkpoint::GgufFile& file);

}  // namespace sluice::models
