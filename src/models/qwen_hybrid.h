// The token mixers of Qwen3-Next and its successors: Gated DeltaNet, and attention with an output gate.
#pragma once

#include <functional>
#include <string>

#include "models/builder.h"

namespace sluice::models {

Value gated_attention(Builder& b, Value x, const std::string& prefix, const RotaryEmbedding& rotary);
// The same, where `attend` does RoPE, the KV cache and attention.
Value gated_attention(Builder& b, Value x, const std::string& prefix,
                      const std::function<Value(const Qkv&)>& attend);

enum class DeltaProjections {
  kSeparate,  // Qwen3.5's in_proj_qkv, in_proj_z, in_proj_b and in_proj_a
  kFused,     // Qwen3-Next's in_proj_qkvz and in_proj_ba, whose rows are grouped by key head
};

Value gated_delta_net(Builder& b, Value x, const std::string& prefix, DeltaProjections projections,
                      Activation output_gate = Activation::kSilu);

// Sets the keys that these two read from those of a GGUF file, and the shared expert's size.
void translate_gguf_hybrid_config(Config& config, const Weights& weights);

}  // namespace sluice::models
