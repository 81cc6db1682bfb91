// Mixtral: Mistral with experts in every layer. Its GGUF files have Llama's architecture.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

void build(Builder& b) {
  SelfAttention attention{.heads = b.heads(),
                          .window = b.config.count("sliding_window"),
                          .interleaved_rope = b.weights.is_gguf()};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const Moe moe = softmax_moe(b, "num_local_experts", "intermediate_size");
  build_decoder(
      b,
      [&](Value x, const std::string& layer, int) {
        return b.self_attention(x, layer + "self_attn.", attention);
      },
      [&](Value x, const std::string& layer, int) { return moe_block(b, x, layer + "mlp.", moe); });
}

void standardize_config(Config& config) { accept_aliases(config, "num_local_experts", {"num_experts"}); }

}  // namespace

Family mixtral_family() {
  return {.types = {"mixtral"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 1000000,
                          "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2,
                          "max_position_embeddings": 131072, "vocab_size": 32000})",
          .build = build,
          .renames = {{"block_sparse_moe.", "mlp."},
                      {".w1.", ".gate_proj."},
                      {".w3.", ".up_proj."},
                      {".w2.", ".down_proj."}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
