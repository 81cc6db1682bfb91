// Granite 4: Mamba-2 or attention, then a shared MLP beside any experts, with Granite's constant factors.
#include <utility>

#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/mamba2.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

Value shared_mlp(Builder& b, Value x, const std::string& layer, bool has_experts) {
  const int size = b.config.size("shared_intermediate_size");
  const Activation activation = b.activation("hidden_act");
  if (b.weights.is_gguf())
    return b.mlp(x, layer + (has_experts ? "mlp.shared_experts." : "mlp."), size, activation);
  const LinearWeights fused = b.load_linear(layer + "shared_mlp.input_linear", 2 * size, x.width);
  const Value gate = b.apply(fused.select_outputs(0, size), x);
  const Value up = b.apply(fused.select_outputs(size, size), x);
  return b.linear(b.glu(activation, gate, up), layer + "shared_mlp.output_linear", x.width);
}

void build(Builder& b) {
  const Config& config = b.config;
  const std::vector<bool> is_attention = b.full_attention_layers("linear_attention", Config::kMaxSize);
  SelfAttention attention{.heads = b.heads(),
                          .scale = static_cast<float>(config.positive("attention_multiplier")),
                          .bias = b.attention_bias(),
                          .interleaved_rope = b.weights.is_gguf()};
  if (const std::string positions = config.word("position_embedding_type", "nope"); positions == "rope") {
    attention.rotary = b.rotary(attention.heads.head_dim);
  } else if (positions != "nope") {
    config.refuse("position_embedding_type", "rope or nope", "use another model");
  }
  const bool has_experts = config.count("num_local_experts") > 0;
  const double residual_multiplier = config.positive("residual_multiplier");
  Value x = b.scale(b.embed(), config.positive("embedding_multiplier"));
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    Value normed = b.rms_norm(x, layer + "input_layernorm");
    Value y = is_attention[i] ? b.self_attention(normed, layer + "self_attn.", attention)
                              : mamba2_mixer(b, normed, layer + "mixer.");
    x = b.add(x, b.scale(y, residual_multiplier));
    normed = b.rms_norm(x, layer + "post_attention_layernorm");
    y = shared_mlp(b, normed, layer, has_experts);
    if (has_experts)
      y = b.add(
          y, moe_block(b, normed, layer + "mlp.", softmax_moe(b, "num_local_experts", "intermediate_size")));
    x = b.add(x, b.scale(y, residual_multiplier));
  }
  b.lm_head(b.rms_norm(x, "norm"), 1 / config.positive("logits_scaling"));
}

void translate_gguf_config(Config& config, const Weights&) {
  translate_gguf_mamba2_config(config);
  translate_gguf_layer_types(config, "linear_attention");
  config.set_word("position_embedding_type", config.flag("rope.scaling.finetuned", true) ? "rope" : "nope");
  config.set_number("num_local_experts", config.count("expert_count"));
  config.copy("shared_intermediate_size", config,
              config.has("expert_shared_feed_forward_length") ? "expert_shared_feed_forward_length"
                                                              : "feed_forward_length");
  for (const auto& [key, gguf_key] : {std::pair{"attention_multiplier", "attention.scale"},
                                      {"embedding_multiplier", "embedding_scale"},
                                      {"residual_multiplier", "residual_scale"},
                                      {"logits_scaling", "logit_scale"}})
    config.copy(key, config, gguf_key);
}

// Gives the Mamba-2 keys the names that the mixer reads.
void standardize_config(Config& config) {
  for (const auto& [key, own] : {std::pair{"mamba_num_heads", "mamba_n_heads"},
                                 {"ssm_state_size", "mamba_d_state"},
                                 {"n_groups", "mamba_n_groups"},
                                 {"conv_kernel", "mamba_d_conv"},
                                 {"use_conv_bias", "mamba_conv_bias"},
                                 {"mamba_hidden_act", "hidden_act"}})
    config.copy(key, config, own);
  if (config.has("mamba_d_head") && !config.has_text("mamba_d_head"))
    config.copy("mamba_head_dim", config, "mamba_d_head");
  if (!config.has("mamba_head_dim"))
    config.set_number("mamba_head_dim", config.positive("mamba_expand", 2) * config.size("hidden_size") /
                                            config.size("mamba_num_heads", 128));
  accept_aliases(config, "layer_types", {"layers_block_type"});
  std::vector<std::string> types = config.words("layer_types");
  for (std::string& type : types)
    type = type == "mamba" ? "linear_attention" : type == "attention" ? "full_attention" : type;
  if (!types.empty()) config.set_words("layer_types", types);
}

}  // namespace

Family granite_hybrid_family() {
  return {.types = {"granitemoehybrid"},
          .gguf_architectures = {"granitehybrid"},
          .defaults = R"({"hidden_act": "silu", "mamba_hidden_act": "silu", "rms_norm_eps": 1e-6,
                          "rope_theta": 10000, "attention_multiplier": 1, "embedding_multiplier": 1,
                          "residual_multiplier": 1, "logits_scaling": 1, "mamba_num_heads": 128,
                          "ssm_state_size": 256, "n_groups": 1, "conv_kernel": 4, "num_local_experts": 8,
                          "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
                          "max_position_embeddings": 2048, "vocab_size": 32000})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{".mamba.", ".mixer."},
                      {".block_sparse_moe.", ".mlp."},
                      {".mlp.input_linear", ".mlp.experts.gate_up_proj"},
                      {".mlp.output_linear", ".mlp.experts.down_proj"},
                      {".mlp.router.layer.", ".mlp.gate."},
                      {".mlp.router.", ".mlp.gate."}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
