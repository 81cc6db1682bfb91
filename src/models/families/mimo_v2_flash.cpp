// MiMo-V2-Flash: keys that are wider than values, sinks in the sliding-window layers, and DeepSeek-V3's
// router.
#include <map>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

// Published configs size the sliding-window layers with "swa_" keys; transformers doubles their KV heads.
AttentionHeads heads_of(const Builder& b, int layer, bool is_full) {
  Config overrides = b.config;
  overrides.set_number("num_key_value_heads", layer_size(b.config, "num_key_value_heads", layer));
  if (!is_full && !b.weights.is_gguf()) {
    overrides.set_number("num_key_value_heads", 2.0 * overrides.size("num_key_value_heads"));
    for (const std::string key : {"num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"})
      overrides.copy(key, b.config, "swa_" + key);
  }
  AttentionHeads heads = b.heads(overrides);
  heads.value_dim = overrides.integer("v_head_dim", 1, kMaxHeadDim);
  return heads;
}

bool is_full_attention(const Builder& b, int layer) {
  if (b.config.has("layer_types")) return b.full_attention_layers("sliding_attention", 1)[layer];
  const bool usual = layer == 0 || (layer + 1) % 6 == 0;
  return layer_number(b.config, "hybrid_layer_pattern", layer, usual ? 0 : 1) == 0;
}

void build(Builder& b) {
  const Config& config = b.config;
  std::map<bool, RotaryEmbedding> rotaries;  // by is_full
  const auto attend = [&](Value x, const std::string& layer, int i) {
    const std::string prefix = layer + "self_attn.";
    const bool is_full = is_full_attention(b, i);
    SelfAttention attention{.heads = heads_of(b, i, is_full),
                            .window = is_full ? 0 : config.size("sliding_window"),
                            .bias = b.attention_bias()};
    if (!rotaries.contains(is_full))
      rotaries[is_full] =
          b.rotary(attention.heads.head_dim, is_full ? "full_attention" : "sliding_attention");
    attention.rotary = rotaries[is_full];
    if (config.flag(is_full ? "add_full_attention_sink_bias" : "add_swa_attention_sink_bias"))
      attention.sinks = b.weights.floats(prefix + "sinks", {attention.heads.num_heads});
    Qkv qkv = b.project_qkv(x, prefix, attention);
    qkv.values = b.scale(qkv.values, config.positive("attention_value_scale", 1));
    return b.linear(b.attend(qkv, attention), prefix + "o_proj", x.width);
  };
  const auto feed_forward = [&](Value x, const std::string& layer, int i) {
    return is_moe_layer(config, i) ? moe_block(b, x, layer + "mlp.", deepseek_moe(b))
                                   : dense_mlp(b)(x, layer, i);
  };
  build_decoder(b, attend, feed_forward);
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_moe_config(config);
  config.copy("v_head_dim", config, "attention.value_length");
  config.set_number("partial_rotary_factor",
                    config.positive("rope.dimension_count") / config.size("head_dim"));
  config.set_number("attention_value_scale", config.positive("attention.value_scale", 1));
  config.set_flag("add_full_attention_sink_bias",
                  weights.has("layers.0.self_attn.sinks") &&
                      layer_number(config, "attention.sliding_window_pattern", 0) == 0);
  std::vector<double> has_experts(config.integer("num_hidden_layers", 1, kMaxLayers));
  for (int i = 0; i < std::ssize(has_experts); ++i)
    has_experts[i] = weights.has(layer_prefix(i) + "mlp.experts.down_proj") ? 1 : 0;
  config.set_numbers("moe_layer_freq", has_experts);
}

void standardize_config(Config& config) {
  accept_aliases(config, "rms_norm_eps", {"layernorm_epsilon"});
  accept_aliases(config, "rope_local_base_freq", {"swa_rope_theta"});
  accept_aliases(config, "n_routed_experts", {"num_local_experts"});
  // As in transformers, this key does not count the token itself.
  if (config.has("sliding_window_size"))
    config.set_number("sliding_window", config.size("sliding_window_size") + 1);
}

}  // namespace

Family mimo_v2_flash_family() {
  return {.types = {"mimo_v2_flash"},
          .gguf_architectures = {"mimo2"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 5000000,
                          "rope_local_base_freq": 10000, "partial_rotary_factor": 0.334,
                          "sliding_window": 129, "num_key_value_heads": 4, "head_dim": 192,
                          "v_head_dim": 128, "attention_value_scale": 0.707,
                          "add_swa_attention_sink_bias": true, "n_routed_experts": 256,
                          "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
                          "first_k_dense_replace": 1, "max_position_embeddings": 131072,
                          "vocab_size": 152576})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{".attention_sink_bias", ".sinks"}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
