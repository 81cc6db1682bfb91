// Rotary position settings, with the scalings that transformers knows.
#pragma once

#include <string_view>

#include "graph/ops.h"
#include "models/config.h"

namespace sluice::models {

struct RopeSettings {
  op::RopeCosSin angles;
  op::Rope rope;
  int max_context = 0;  // a scaling may stretch it beyond max_position_embeddings
};

// `layer_type` picks from a "rope_parameters" that is keyed by it. `context` is LoadOptions::context.
RopeSettings read_rope(const Config& config, int head_dim, int context, std::string_view layer_type = "");

}  // namespace sluice::models
