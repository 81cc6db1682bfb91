// Weights that no file holds: vLLM's --load-format dummy.
#pragma once

#include <memory>

#include "models/config.h"
#include "models/weights.h"

namespace sluice::models {

// Makes whatever is asked for, the same on every run, and has no optional tensor. A matrix is in the format
// that the quantization `settings` give its module. `root` is config.json.
std::unique_ptr<Weights> dummy_weights(const Config& root, const Config& settings, const Renames& renames);

// Checks every name and shape against `stored`, whose values are missing, and makes up those of small
// tensors.
std::unique_ptr<Weights> with_dummy_values(std::unique_ptr<Weights> stored);

}  // namespace sluice::models
