// Qwen3.5's text model, dense or MoE: three Gated DeltaNet layers per gated attention layer.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/families/vision_towers.h"
#include "models/heads/mtp.h"
#include "models/moe.h"
#include "models/qwen_hybrid.h"

namespace sluice::models {
namespace {

RotaryEmbedding rotary_of(Builder& b) {
  const int head_dim = b.heads().head_dim;
  return b.is_multimodal ? b.mrope(head_dim, {11, 11, 10}) : b.rotary(head_dim);
}

Sublayer feed_forward(Builder& b) {
  if (!b.config.word("model_type").starts_with("qwen3_5_moe")) return dense_mlp(b);
  return [&b](Value x, const std::string& layer, int) {
    return gated_shared_expert_moe_block(b, x, layer + "mlp.", true);
  };
}

void build(Builder& b) {
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full =
      b.full_attention_layers("linear_attention", b.config.size("full_attention_interval", 4));
  const RotaryEmbedding rotary = rotary_of(b);
  const Sublayer token_mixer = [&](Value x, const std::string& layer, int i) {
    return is_full[i] ? gated_attention(b, x, layer + "self_attn.", rotary)
                      : gated_delta_net(b, x, layer + "linear_attn.", DeltaProjections::kSeparate);
  };
  build_decoder(b, token_mixer, feed_forward(b));
}

void build_mtp(HeadBuilder& b, const MtpModules& modules) {
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const auto attend = [&](Value x, const std::string& layer, int) {
    return gated_attention(b, x, layer + "self_attn.", rotary_of(b));
  };
  build_mtp_head(b, modules, attend, feed_forward(b));
}

}  // namespace

Family qwen3_5_family() {
  return {.types = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe"},
          .gguf_architectures = {"qwen35", "qwen35moe"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "head_dim": 256,
                          "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                          "linear_value_head_dim": 128, "max_position_embeddings": 32768, "vocab_size": 248320})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_hybrid_config,
          .load_vision_tower = load_qwen3_5_vision_tower,
          .build_mtp = build_mtp};
}

}  // namespace sluice::models
