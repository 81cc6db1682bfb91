// EAGLE3: one Llama layer over the residual stream of three of the target's layers.
#pragma once

#include "models/heads/head_builder.h"

namespace sluice::models {

// `root` is config.json, in the layout of the EAGLE repository, SpecForge, ModelOpt or `speculators`.
bool is_eagle3(const Config& root);

// Without `has_values`, the weights are only for measuring.
DraftHead load_eagle3(const Target& target, const Config& root, const Weights& weights, bool has_values);

}  // namespace sluice::models
