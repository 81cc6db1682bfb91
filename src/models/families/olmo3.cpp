// OLMo 2, which norms each block's output instead of its input; and Olmo 3, which adds sliding windows.
#include "models/families/family.h"
#include "models/layer_settings.h"

namespace sluice::models {
namespace {

Value attend(Builder& b, Value x, const std::string& prefix, const SelfAttention& attention) {
  Qkv qkv = b.project_qkv(x, prefix, attention);
  // Each norm spans all heads.
  qkv.queries = b.rms_norm(qkv.queries, prefix + "q_norm");
  qkv.keys = b.rms_norm(qkv.keys, prefix + "k_norm");
  return b.linear(b.attend(qkv, attention), prefix + "o_proj", x.width);
}

void build(Builder& b) {
  const Config& config = b.config;
  const std::vector<bool> is_full = b.full_attention_layers("sliding_attention", 4);
  SelfAttention full{.heads = b.heads(), .bias = b.attention_bias()};
  SelfAttention sliding = full;
  full.rotary = b.rotary(full.heads.head_dim, "full_attention");
  sliding.window = config.count("sliding_window");
  const bool is_olmo2 = config.word("model_type") == "olmo2";
  if (!is_olmo2) sliding.rotary = b.rotary(full.heads.head_dim, "sliding_attention");
  Value x = b.embed();
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    const Value attn_output = attend(b, x, layer + "self_attn.", is_olmo2 || is_full[i] ? full : sliding);
    x = b.add(x, b.rms_norm(attn_output, layer + "post_attention_layernorm"));
    const Value mlp_output =
        b.mlp(x, layer + "mlp.", config.size("intermediate_size"), b.activation("hidden_act"));
    x = b.add(x, b.rms_norm(mlp_output, layer + "post_feedforward_layernorm"));
  }
  b.lm_head(b.rms_norm(x, "norm"));
}

void translate_gguf_config(Config& config, const Weights&) {
  if (config.count("sliding_window") > 0) config.set_word("model_type", "olmo3");
}

void standardize_config(Config& config) {
  if (!config.has("rope_theta"))
    config.set_number("rope_theta", config.word("model_type") == "olmo2" ? 1e4 : 5e5);
  accept_aliases(config, "rope_local_base_freq", {"rope_theta"});
}

}  // namespace

Family olmo3_family() {
  return {.types = {"olmo2", "olmo3"},
          .gguf_architectures = {"olmo2"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "sliding_window": 4096,
                          "max_position_embeddings": 2048, "vocab_size": 50304})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
