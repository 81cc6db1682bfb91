// Laguna: a softplus gate on the attention's output, a number of heads for each layer, and experts with a
// sigmoid router.
#include <algorithm>
#include <utility>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

bool has_gate_per_head(const Config& config) {
  const std::string gating = config.has_text("gating") ? config.word("gating") : "";
  if (gating == "per-element") return false;
  if (gating.empty() ? !config.flag("gating", true) : gating != "per-head")
    config.refuse("gating", "true, per-head or per-element", "use another model");
  return true;
}

Value gated_attention(Builder& b, Value x, int index, const RotaryEmbedding& rotary, int window) {
  const std::string prefix = layer_prefix(index) + "self_attn.";
  Config overrides = b.config;
  if (b.config.has("num_attention_heads_per_layer"))
    overrides.set_number("num_attention_heads", layer_size(b.config, "num_attention_heads_per_layer", index));
  const SelfAttention attention{
      .heads = b.heads(overrides), .rotary = rotary, .window = window, .bias = b.attention_bias()};
  Qkv qkv = b.project_qkv(x, prefix, attention);
  const Value gate = b.linear(x, prefix + "g_proj",
                              has_gate_per_head(b.config) ? attention.heads.num_heads : qkv.queries.width);
  qkv = b.qk_norm(qkv, prefix, attention.heads.head_dim);
  return b.linear(b.glu(Activation::kSoftplus, gate, b.attend(qkv, attention)), prefix + "o_proj", x.width);
}

Value feed_forward(Builder& b, Value x, const std::string& layer, int index) {
  const Config& config = b.config;
  if (!is_moe_layer(config, index)) return dense_mlp(b)(x, layer, index);
  Moe moe = sigmoid_moe(b, "num_experts", "moe_intermediate_size");
  moe.routed_scaling_factor = config.positive("moe_routed_scaling_factor", 1);
  moe.router_soft_cap = config.positive_or_zero("moe_router_logit_softcapping");
  moe.shared_intermediate_size = config.count("shared_expert_intermediate_size");
  return moe_block(b, x, layer + "mlp.", moe);
}

void build(Builder& b) {
  for (const char* key : {"moe_apply_router_weight_on_input", "swa_attention_sink_enabled"}) {
    if (b.config.flag(key)) b.config.refuse(key, "false", "use another model");
  }
  const std::vector<bool> is_full = b.full_attention_layers("sliding_attention", 1);
  const int head_dim = b.config.size("head_dim");
  const RotaryEmbedding full = b.rotary(head_dim, "full_attention");
  const RotaryEmbedding sliding = std::ranges::min(is_full) ? full : b.rotary(head_dim, "sliding_attention");
  const auto attend = [&](Value x, const std::string&, int i) {
    return is_full[i] ? gated_attention(b, x, i, full, 0)
                      : gated_attention(b, x, i, sliding, b.config.size("sliding_window"));
  };
  build_decoder(b, attend,
                [&](Value x, const std::string& layer, int i) { return feed_forward(b, x, layer, i); });
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_moe_config(config);
  config.copy("moe_routed_scaling_factor", config, "routed_scaling_factor");
  config.copy("shared_expert_intermediate_size", config, "expert_shared_feed_forward_length");
  config.copy("num_attention_heads_per_layer", config, "attention.head_count");
  const Shape per_head{layer_size(config, "attention.head_count", 0), config.size("hidden_size")};
  config.set_word("gating", weights.stored_shape("layers.0.self_attn.g_proj.weight") == per_head
                                ? "per-head"
                                : "per-element");
  // GGUF files omit the layers' types. Every model with a window starts each four layers with a full one.
  if (config.count("sliding_window") > 0 && config.has("rope_local_base_freq") &&
      !config.has("layer_types")) {
    std::vector<std::string> types(config.integer("num_hidden_layers", 1, kMaxLayers), "sliding_attention");
    for (size_t i = 0; i < types.size(); i += 4) types[i] = "full_attention";
    config.set_words("layer_types", types);
  }
  Config parameters("{}", config.source());
  for (const auto& [type, key] : {std::pair{"full_attention", "rope.dimension_count"},
                                  {"sliding_attention", "rope.dimension_count_swa"}}) {
    Config section("{}", config.source());
    section.set_number("partial_rotary_factor",
                       config.positive(key, config.size("head_dim")) / config.size("head_dim"));
    parameters.set_child(type, section);
  }
  config.set_child("rope_parameters", parameters);
}

// Some checkpoints have one set of RoPE settings, or that and swa_rope_parameters.
void standardize_config(Config& config) {
  if (!config.has("swa_rope_parameters")) return;
  Config parameters = config.child("rope_parameters");
  if (!parameters.has("full_attention"))
    parameters.set_child("full_attention", config.child("rope_parameters"));
  parameters.set_child("sliding_attention", config.child("swa_rope_parameters"));
  config.set_child("rope_parameters", parameters);
}

}  // namespace

Family laguna_family() {
  return {.types = {"laguna"},
          .gguf_architectures = {"laguna"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "sliding_window": 512,
                          "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 500000,
                          "rope_local_base_freq": 10000,
                          "rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}},
                          "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                          "shared_expert_intermediate_size": 512, "first_k_dense_replace": 1,
                          "max_position_embeddings": 131072, "vocab_size": 100352})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{"mlp.experts.e_score_", "mlp.gate.e_score_"}, {".shared_expert.", ".shared_experts."}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
