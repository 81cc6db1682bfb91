// The stacks of decoder layers that most families share.
#pragma once

#include <functional>
#include <string>

#include "models/builder.h"

namespace sluice::models {

// A layer's attention or feed-forward block. `x` is its normed input, and `layer` is layer_prefix(index).
using Sublayer = std::function<Value(Value x, const std::string& layer, int index)>;

// The gated MLP of intermediate_size.
Sublayer dense_mlp(Builder& b, std::string_view activation_key = "hidden_act");

// A whole model like Llama: the embeddings, layers with a norm before each block, the last norm and lm_head.
void build_decoder(Builder& b, const Sublayer& attention, const Sublayer& feed_forward);

// Layers like Gemma's, with a norm before and after each block. The config's `post_epsilon_key` gives the
// epsilon of the norms after.
Value sandwich_norm_layers(Builder& b, Value x, const Sublayer& attention, const Sublayer& feed_forward,
                           std::string_view post_epsilon_key = "rms_norm_eps");

}  // namespace sluice::models
