// Granite: Llama with constant factors on the embeddings, the attention scores, each block's output and the
// logits.
#include "models/families/family.h"

namespace sluice::models {
namespace {

void build(Builder& b) {
  const Config& config = b.config;
  SelfAttention attention{.heads = b.heads(),
                          .scale = static_cast<float>(config.positive("attention_multiplier")),
                          .bias = b.attention_bias(),
                          .interleaved_rope = b.weights.is_gguf()};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const double residual_multiplier = config.positive("residual_multiplier");
  Value x = b.scale(b.embed(), config.positive("embedding_multiplier"));
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    const Value attn_output =
        b.self_attention(b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", attention);
    x = b.add(x, b.scale(attn_output, residual_multiplier));
    const Value mlp_output = b.mlp(b.rms_norm(x, layer + "post_attention_layernorm"), layer + "mlp.",
                                   config.size("intermediate_size"), b.activation("hidden_act"));
    x = b.add(x, b.scale(mlp_output, residual_multiplier));
  }
  b.lm_head(b.rms_norm(x, "norm"), 1 / config.positive("logits_scaling"));
}

void translate_gguf_config(Config& config, const Weights&) {
  if (!config.flag("rope.scaling.finetuned", true))  // llama.cpp then leaves RoPE out
    config.refuse("rope.scaling.finetuned", "true", "use the model's safetensors");
  config.copy("attention_multiplier", config, "attention.scale");
  config.copy("embedding_multiplier", config, "embedding_scale");
  config.copy("residual_multiplier", config, "residual_scale");
  config.copy("logits_scaling", config, "logit_scale");
}

}  // namespace

Family granite_family() {
  return {.types = {"granite"},
          .gguf_architectures = {"granite"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1,
                          "logits_scaling": 1, "max_position_embeddings": 2048, "vocab_size": 32000})",
          .build = build,
          .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
