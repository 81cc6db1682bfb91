// Multi-head latent attention (MLA), with DeepSeek's sparse attention (DSA) as an option.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "models/builder.h"
#include "models/decoder.h"

namespace sluice::models {

struct Mla {
  int heads = 0;
  int q_lora_rank = 0;  // 0 for a plain q_proj
  int kv_lora_rank = 0;
  int nope_dim = 0;
  int rope_dim = 0;
  int value_dim = 0;
  float scale = 0;
  std::optional<RotaryEmbedding> rotary;  // without it, the rope_dim columns are not rotated
  bool interleaved_rope = true;
};

Mla read_mla(Builder& b, bool has_rope = true);

// Gives the positions to attend to, from the layer's input and the queries' latent.
using ChoosePositions = std::function<Value(Value x, Value query_latent)>;

// The cache holds only the latent and the shared RoPE key. As in vLLM's decode path, kv_b_proj is absorbed:
// its key half goes into the queries, and its value half is applied to the attention's result.
Value mla_attention(Builder& b, Value x, const std::string& prefix, const Mla& mla,
                    const ChoosePositions& choose = nullptr);

// DeepSeek-V3.2's lightning indexer. `prefix` is its own.
Value lightning_indexer(Builder& b, Value x, Value query_latent, const std::string& prefix, const Mla& mla,
                        bool interleaved_rope);

// A linear layer that --quantization leaves alone, since it is small and a choice hangs on it.
Value sensitive_linear(Builder& b, Value x, const std::string& module, int outputs);

// DeepSeek-V3 and its like: these attention layers, and dense MLPs or DeepSeek's MoE blocks.
void build_mla_decoder(Builder& b, const Sublayer& attention);

// Sets the keys that these read from those of a GGUF file.
void translate_gguf_mla_config(Config& config, const Weights& weights);

}  // namespace sluice::models
