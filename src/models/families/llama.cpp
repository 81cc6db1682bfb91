// Llama, and the families that differ from it only in settings: Mistral, which has a sliding window, and
// Seed-OSS.
#include "models/decoder.h"
#include "models/families/family.h"

namespace sluice::models {
namespace {

// `windows` has one for each layer.
void build_with_windows(Builder& b, const std::vector<int>& windows, bool interleaved_rope) {
  SelfAttention attention{.heads = b.heads(), .interleaved_rope = interleaved_rope};
  attention.rotary = b.rotary(attention.heads.head_dim);
  attention.bias = b.attention_bias();
  const auto attend = [&](Value x, const std::string& layer, int i) {
    attention.window = windows[i];
    return b.self_attention(x, layer + "self_attn.", attention);
  };
  build_decoder(b, attend, dense_mlp(b));
}

void build_llama(Builder& b) { build_with_windows(b, std::vector<int>(b.num_layers()), b.weights.is_gguf()); }

void build_seed_oss(Builder& b) { build_with_windows(b, std::vector<int>(b.num_layers()), false); }

void build_mistral(Builder& b) {
  std::vector<int> windows;
  for (const bool full : b.full_attention_layers("sliding_attention", b.num_layers() + 1)) {
    windows.push_back(full ? 0 : b.config.count("sliding_window"));
  }
  build_with_windows(b, windows, false);
}

// Mistral's and Mixtral's files say "llama" too.
void translate_gguf_config(Config& config, const Weights&) {
  if (config.count("expert_count") > 0) config.set_word("model_type", "mixtral");
  const int head_dim =
      config.size("head_dim", config.size("hidden_size") / config.size("num_attention_heads"));
  if (config.size("rope.dimension_count", head_dim) != head_dim)
    config.refuse("rope.dimension_count", std::to_string(head_dim) + ", the size of a head",
                  "use another model");
}

void translate_seed_oss_gguf_config(Config& config, const Weights& weights) {
  config.set_flag("attention_bias", weights.has("layers.0.self_attn.q_proj.bias"));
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

Family seed_oss_family() {
  return {.types = {"seed_oss"},
          .gguf_architectures = {"seed_oss"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "attention_bias": true, "head_dim": 128, "num_key_value_heads": 8,
                          "max_position_embeddings": 524288, "vocab_size": 155136})",
          .build = build_seed_oss,
          .translate_gguf_config = translate_seed_oss_gguf_config};
}

}  // namespace sluice::models
