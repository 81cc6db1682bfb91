// Llama, and Mistral, which is Llama with a sliding window.
#include "models/families/family.h"

namespace sluice::models {
namespace {

// `windows` has one for each layer.
void build_decoder(Builder& b, const std::vector<int>& windows) {
  const Config& config = b.config;
  SelfAttention attention{.heads = b.heads(),
                          .bias = config.flag("attention_bias") ? Bias::kRequired : Bias::kOptional,
                          .interleaved_rope = b.weights.is_gguf()};
  attention.rotary = b.rotary(attention.heads.head_dim);
  Value x = b.embed();
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    attention.window = windows[i];
    x = b.add(x, b.self_attention(b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", attention));
    x = b.add(x, b.mlp(b.rms_norm(x, layer + "post_attention_layernorm"), layer + "mlp.",
                       config.size("intermediate_size"), b.activation("hidden_act")));
  }
  b.lm_head(b.rms_norm(x, "norm"));
}

void build_llama(Builder& b) { build_decoder(b, std::vector<int>(b.num_layers())); }

void build_mistral(Builder& b) {
  std::vector<int> windows;
  for (const bool full : b.full_attention_layers("sliding_attention", b.num_layers() + 1)) {
    windows.push_back(full ? 0 : b.config.count("sliding_window"));
  }
  build_decoder(b, windows);
}

// Mistral's and Mixtral's files say "llama" too.
void translate_gguf_config(Config& config, const Weights&) {
  if (config.count("expert_count") > 0) config.refuse("expert_count", "0", "Mixtral is not supported");
  const int head_dim =
      config.size("head_dim", config.size("hidden_size") / config.size("num_attention_heads"));
  if (config.size("rope.dimension_count", head_dim) != head_dim)
    config.refuse("rope.dimension_count", std::to_string(head_dim) + ", the size of a head",
                  "use another model");
}

}  // namespace

Family llama_family() {
  return {.types = {"llama"},
          .gguf_architectures = {"llama"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "max_position_embeddings": 2048, "vocab_size": 32000})",
          .build = build_llama,
          .translate_gguf_config = translate_gguf_config};
}

Family mistral_family() {
  return {
      .types = {"mistral", "ministral"},
      .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096,
                          "num_key_value_heads": 8, "max_position_embeddings": 131072, "vocab_size": 32000})",
      .build = build_mistral};
}

}  // namespace sluice::models
