// RoPE settings, with the rope_scaling types that transformers supports.
#pragma once

#include <string_view>

#include "graph/ops.h"
#include "models/config.h"

namespace sluice::models {

struct RopeSettings {
  op::RopeCosSin cos_sin;
  op::Rope rope;
  int max_context = 0;  // a scaling may stretch it beyond max_position_embeddings
};

// `layer_type` selects from a "rope_parameters" that is keyed by it. `max_model_len` is as in LoadOptions.
RopeSettings read_rope(const Config& config, int head_dim, int max_model_len,
                       std::string_view layer_type = "");

// The object that has `key`, rope_scaling or rope_parameters, or else the one that should.
Config rope_section(const Config& config, std::string_view key);

}  // namespace sluice::models
