// Gemma 4's assistant: a few narrow layers that have queries only, and attend to the target's KV cache.
#pragma once

#include "models/heads/head_builder.h"

namespace sluice::models {

// `config` is the text_config, or that of a GGUF file.
DraftHead load_gemma4_assistant(const Target& target, Config config, const Weights& weights);

}  // namespace sluice::models
