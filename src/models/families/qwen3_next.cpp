// Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's predecessor, whose Gated DeltaNet has fused projections.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/heads/mtp.h"
#include "models/moe.h"
#include "models/qwen_hybrid.h"

namespace sluice::models {
namespace {

void build(Builder& b) {
  const Config& config = b.config;
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full =
      b.full_attention_layers("linear_attention", config.size("full_attention_interval", 4));
  const RotaryEmbedding rotary = b.rotary(b.heads().head_dim);
  const auto token_mixer = [&](Value x, const std::string& layer, int i) {
    return is_full[i] ? gated_attention(b, x, layer + "self_attn.", rotary)
                      : gated_delta_net(b, x, layer + "linear_attn.", DeltaProjections::kFused);
  };
  const auto feed_forward = [&](Value x, const std::string& layer, int i) {
    if (!is_qwen_moe_layer(config, i)) return dense_mlp(b)(x, layer, i);
    return gated_shared_expert_moe_block(b, x, layer + "mlp.", config.flag("norm_topk_prob"));
  };
  build_decoder(b, token_mixer, feed_forward);
}

void build_mtp(HeadBuilder& b, const MtpModules& modules) {
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const auto attend = [&](Value x, const std::string& layer, int) {
    return gated_attention(b, x, layer + "self_attn.", b.rotary(b.heads().head_dim));
  };
  build_mtp_head(b, modules, attend, [&](Value x, const std::string& layer, int) {
    return gated_shared_expert_moe_block(b, x, layer + "mlp.", b.config.flag("norm_topk_prob"));
  });
}

}  // namespace

Family qwen3_next_family() {
  return {.types = {"qwen3_next"},
          .gguf_architectures = {"qwen3next"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "head_dim": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.25,
                          "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                          "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                          "linear_num_value_heads": 32, "num_experts": 512, "num_experts_per_tok": 10,
                          "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                          "norm_topk_prob": true, "max_position_embeddings": 32768, "vocab_size": 151936})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_hybrid_config,
          .build_mtp = build_mtp};
}

}  // namespace sluice::models
