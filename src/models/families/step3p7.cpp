// Step 3.5 and 3.7 Flash's text model: a sigmoid gate on each attention head, more heads in the
// sliding-window layers, and experts with a sigmoid router and a clamped SwiGLU.
#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

constexpr std::string_view kRemedy = "use another model";

// The config as one attention layer sees it. Published configs have lists where transformers has a section
// for each type of layer.
Config attention_settings(const Config& config, int layer, bool is_full) {
  Config settings = config;
  for (const char* key : {"num_attention_heads", "num_key_value_heads"})
    settings.set_number(key, layer_size(config, key, layer));
  if (!is_full) {
    const Config other = config.child("attention_other_setting");
    settings.copy("num_attention_heads", other, "num_attention_heads");
    settings.copy("num_key_value_heads", other, "num_attention_groups");
    settings.copy("num_attention_heads", config, "num_sliding_attention_heads");
  }
  if (const std::optional<Config> own = per_layer_config(config, layer)) settings.override_with(*own);
  settings.set_number("rope_theta", layer_number(config, "rope_theta", layer));
  accept_aliases(settings, "rope_local_base_freq", {"rope_theta"});
  settings.set_number("partial_rotary_factor", layer_number(config, "partial_rotary_factors", layer, 1));
  return settings;
}

Value gated_attention(Builder& b, Value x, const std::string& prefix, const SelfAttention& attention) {
  if (!b.config.flag("use_head_wise_attn_gate")) return b.self_attention(x, prefix, attention);
  const Qkv qkv = b.project_qkv(x, prefix, attention);
  const Value gate = b.linear(x, prefix + "g_proj", attention.heads.num_heads);
  const Value attn_output = b.attend(b.qk_norm(qkv, prefix, attention.heads.head_dim), attention);
  return b.linear(b.glu(Activation::kSigmoid, gate, attn_output), prefix + "o_proj", x.width);
}

bool has_experts(const Config& config, int layer) {
  constexpr std::string_view kKey = "moe_layers_enum";
  if (config.has("mlp_layer_types") || !config.has(kKey)) return is_moe_layer(config, layer);
  if (config.has_list(kKey)) return std::ranges::count(config.numbers(kKey), layer) > 0;
  std::string list = config.text(kKey);
  if (list.find_first_not_of("0123456789, ") != std::string::npos)
    config.refuse(kKey, "layer numbers with commas between them");
  std::erase(list, ' ');
  return ("," + list + ",").find("," + std::to_string(layer) + ",") != std::string::npos;
}

Gating clamped_swiglu(const Config& config, std::string_view limits_key, int layer) {
  const double limit = layer_number(config, limits_key, layer, 0);
  if (limit < 0) config.refuse(limits_key, "a list of numbers, none negative");
  return {.limit = static_cast<float>(limit), .form = Gating::Form::kClampAfter};
}

Value feed_forward(Builder& b, Value x, const std::string& prefix, int layer) {
  const Config& config = b.config;
  const Gating dense_gating = clamped_swiglu(config, "swiglu_limits_shared", layer);
  if (!has_experts(config, layer)) return b.mlp(x, prefix, config.size("intermediate_size"), dense_gating);
  Moe moe = sigmoid_moe(b, "n_routed_experts", "moe_intermediate_size");
  moe.has_correction_bias = config.flag("use_moe_router_bias", true);
  moe.router.renormalize = config.flag("norm_expert_weight", true);
  moe.routed_scaling_factor = config.positive("moe_router_scaling_factor", 1);
  moe.gating = clamped_swiglu(config, "swiglu_limits", layer);
  const Value routed = moe_block(b, x, prefix, moe);
  return b.add(routed, b.mlp(x, prefix + "shared_experts.", config.size("share_expert_dim"), dense_gating));
}

void check_fixed_settings(const Config& config) {
  if (config.word("moe_router_activation", "sigmoid") != "sigmoid")
    config.refuse("moe_router_activation", "sigmoid", kRemedy);
  if (config.word("att_impl_type", "gqa") != "gqa") config.refuse("att_impl_type", "GQA", kRemedy);
  if (config.flag("sink")) config.refuse("sink", "false", kRemedy);
  if (std::ranges::count(config.words("yarn_only_types"), "sliding_attention") > 0)
    config.refuse("yarn_only_types", "full_attention alone", kRemedy);
}

void build(Builder& b) {
  const Config& config = b.config;
  check_fixed_settings(config);
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full = b.full_attention_layers("sliding_attention", 1);
  std::map<std::tuple<bool, int, double, double>, RotaryEmbedding> rotaries;
  const auto attend = [&](Value x, const std::string& layer, int i) {
    const Config settings = attention_settings(config, i, is_full[i]);
    SelfAttention attention{.heads = b.heads(settings),
                            .window = is_full[i] ? 0 : config.size("sliding_window"),
                            .bias = b.attention_bias(),
                            .qk_norm = true};
    const int head_dim = attention.heads.head_dim;
    attention.scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", head_dim)));
    if (layer_number(config, "use_rope_layers", i, 1) != 0) {
      RotaryEmbedding& rotary = rotaries[{is_full[i], head_dim, settings.number("rope_theta"),
                                          settings.number("partial_rotary_factor")}];
      if (rotary.is_none())
        rotary = b.rotary(settings, head_dim, is_full[i] ? "full_attention" : "sliding_attention");
      attention.rotary = rotary;
    }
    return gated_attention(b, x, layer + "self_attn.", attention);
  };
  build_decoder(b, attend, [&](Value x, const std::string& layer, int i) {
    return feed_forward(b, x, layer + "mlp.", i);
  });
}

void translate_gguf_config(Config& config, const Weights&) {
  translate_gguf_moe_config(config);
  config.copy("norm_expert_weight", config, "expert_weights_norm");
  config.copy("moe_router_scaling_factor", config, "expert_weights_scale");
  config.copy("share_expert_dim", config, "expert_shared_feed_forward_length");
  config.copy("swiglu_limits", config, "swiglu_clamp_exp");
  config.copy("swiglu_limits_shared", config, "swiglu_clamp_shexp");
  // GGUF files do not say that the full-attention layers rotate half of each head.
  config.set_child("rope_parameters",
                   Config(R"({"full_attention": {"partial_rotary_factor": 0.5}})", config.source()));
}

void standardize_config(Config& config) {
  accept_aliases(config, "num_key_value_heads", {"num_attention_groups"});
  accept_aliases(config, "n_routed_experts", {"moe_num_experts", "num_local_experts", "num_experts"});
  accept_aliases(config, "num_experts_per_tok", {"moe_top_k"});
  accept_aliases(config, "share_expert_dim", {"share_expert_dims"});
}

}  // namespace

Family step3p7_family() {
  return {.types = {"step3p5", "step3p7", "step3p7_text"},
          .gguf_architectures = {"step35"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000,
                          "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128,
                          "use_head_wise_attn_gate": true, "n_routed_experts": 288,
                          "num_experts_per_tok": 8, "moe_intermediate_size": 1280,
                          "share_expert_dim": 1280, "first_k_dense_replace": 3,
                          "max_position_embeddings": 128000, "vocab_size": 128815})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{".moe.gate.", ".mlp.gate."},
                      {".moe.router_bias", ".mlp.gate.e_score_correction_bias"},
                      {".moe.experts.", ".mlp.experts."},
                      {".moe.", ".mlp.experts."},
                      {".share_expert.", ".mlp.shared_experts."}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
