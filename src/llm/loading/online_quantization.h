// vLLM's methods of quantizing a checkpoint as it loads.
#pragma once

#include <filesystem>

#include "sluice/engine_args.h"

namespace sluice::llm {

// If the checkpoint at `location` is not quantized and `args` name such a method, replaces it by int8 or
// int4, and logs that.
EngineArgs with_nearest_quantization(EngineArgs args, const std::filesystem::path& location);

}  // namespace sluice::llm
