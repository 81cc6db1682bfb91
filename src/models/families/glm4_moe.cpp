// GLM-4.5 to 4.7: attention with partial RoPE, and DeepSeek-V3's MoE block.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/heads/mtp.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

Sublayer self_attention(Builder& b) {
  SelfAttention attention{
      .heads = b.heads(), .bias = b.attention_bias(), .qk_norm = b.config.flag("use_qk_norm")};
  attention.rotary = b.rotary(attention.heads.head_dim);
  return [&b, attention](Value x, const std::string& layer, int) {
    return b.self_attention(x, layer + "self_attn.", attention);
  };
}

void build(Builder& b) {
  const auto feed_forward = [&](Value x, const std::string& layer, int i) {
    return is_moe_layer(b.config, i) ? moe_block(b, x, layer + "mlp.", deepseek_moe(b))
                                     : dense_mlp(b)(x, layer, i);
  };
  build_decoder(b, self_attention(b), feed_forward);
}

void build_mtp(HeadBuilder& b, const MtpModules& modules) {
  build_deepseek_mtp_head(b, modules, self_attention(b));
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_moe_config(config);
  const int head_dim =
      config.size("head_dim", config.size("hidden_size") / config.size("num_attention_heads"));
  config.set_number("partial_rotary_factor", config.positive("rope.dimension_count") / head_dim);
  config.set_flag("use_qk_norm", weights.has("layers.0.self_attn.q_norm"));
}

void standardize_config(Config& config) { accept_aliases(config, "n_routed_experts", {"num_local_experts"}); }

}  // namespace

Family glm4_moe_family() {
  return {.types = {"glm4_moe"},
          .gguf_architectures = {"glm4moe"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000,
                          "partial_rotary_factor": 0.5, "num_key_value_heads": 8,
                          "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
                          "moe_intermediate_size": 1408, "first_k_dense_replace": 1,
                          "max_position_embeddings": 131072, "vocab_size": 151552})",
          .stop_tokens = {"<|user|>", "<|observation|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config,
          .build_mtp = build_mtp};
}

}  // namespace sluice::models
