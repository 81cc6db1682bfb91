// The Mamba-2 mixer, and what the other recurrent layers share with it.
#pragma once

#include <string>
#include <vector>

#include "models/builder.h"

namespace sluice::models {

// It reads Nemotron-H's keys: mamba_num_heads, mamba_head_dim, ssm_state_size, n_groups, conv_kernel,
// use_conv_bias, mamba_hidden_act and time_step_limit.
Value mamba2_mixer(Builder& b, Value x, const std::string& prefix);

// Sets those keys from a GGUF file's.
void translate_gguf_mamba2_config(Config& config);

// A depthwise conv1d module, whose kernel size is in the config's `taps_key`.
op::CausalConv load_causal_conv(const Builder& b, const std::string& module, int channels,
                                std::string_view taps_key, Activation activation, bool has_bias = false);

// exp(A_log).
std::vector<float> load_decay_rates(const Builder& b, const std::string& name, int heads);

// A hybrid's GGUF file lists each layer's KV heads, with 0 where it has no attention. This sets
// num_key_value_heads to one number, and layer_types to full_attention or `other_type` for each layer.
void translate_gguf_layer_types(Config& config, std::string_view other_type);

}  // namespace sluice::models
