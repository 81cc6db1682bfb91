// Settings that a config gives for each layer. A list may go on past the last layer, for multi-token
// prediction layers.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "models/config.h"

namespace sluice::models {

// The key holds one number for all layers, or a list.
double layer_number(const Config& config, std::string_view key, int layer);
double layer_number(const Config& config, std::string_view key, int layer, double fallback);
int layer_size(const Config& config, std::string_view key, int layer);

// The layer's entry in "per_layer_config", whose keys may have leading zeros.
std::optional<Config> per_layer_config(const Config& config, int layer);

// By "no_rope_layers", where 1 means RoPE despite the name, or else by "no_rope_layer_interval".
bool uses_rope(const Config& config, int layer);

// Whether the layer has experts, by "mlp_layer_types", a list in "moe_layer_freq", or
// "first_k_dense_replace".
bool is_moe_layer(const Config& config, int layer);

// If `key` is absent, gives it the value of the first of `aliases` that is present.
void accept_aliases(Config& config, std::string_view key, std::initializer_list<std::string_view> aliases);

}  // namespace sluice::models
