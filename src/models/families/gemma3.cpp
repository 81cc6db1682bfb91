// Gemma 3's text model: five sliding-window layers per full-attention layer, and a norm before and after
// every attention and MLP.
#include <cmath>

#include "models/decoder.h"
#include "models/families/family.h"

namespace sluice::models {
namespace {

void build(Builder& b) {
  const Config& config = b.config;
  if (config.flag("use_bidirectional_attention")) {
    config.refuse("use_bidirectional_attention", "false", "use a model that generates text");
  }
  if (config.has("attn_logit_softcapping"))
    config.refuse("attn_logit_softcapping", "null", "use another model");
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full =
      b.full_attention_layers("sliding_attention", config.size("sliding_window_pattern", 6));

  SelfAttention full{.heads = b.heads(),
                     .scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar"))),
                     .qk_norm = true};
  SelfAttention sliding = full;
  full.rotary = b.rotary(full.heads.head_dim, "full_attention");
  sliding.rotary = b.rotary(full.heads.head_dim, "sliding_attention");
  sliding.window = config.count("sliding_window");

  const auto attend = [&](Value x, const std::string& layer, int i) {
    return b.self_attention(x, layer + "self_attn.", is_full[i] ? full : sliding);
  };
  Value x = b.embed();
  x = sandwich_norm_layers(b, b.scale(x, std::sqrt(x.width)), attend, dense_mlp(b, "hidden_activation"));
  b.lm_head(b.rms_norm(x, "norm"));
}

void translate_gguf_config(Config& config, const Weights&) {
  if (!config.has("sliding_window")) config.set_number("sliding_window_pattern", 1);
  // GGUF files omit query_pre_attn_scalar. It is head_dim in every model but the 27B, which has 62 layers.
  const bool is_27b = config.size("block_count") == 62;
  config.set_number("query_pre_attn_scalar",
                    is_27b ? config.positive("embedding_length") / config.size("attention.head_count")
                           : config.size("attention.key_length"));
}

}  // namespace

Family gemma3_family() {
  // The published configs of the larger models rely on most of these defaults.
  return {
      .types = {"gemma3_text"},
      .gguf_architectures = {"gemma3"},
      .defaults = R"({"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "rope_theta": 1000000,
                          "rope_local_base_freq": 10000, "sliding_window": 4096, "query_pre_attn_scalar": 256,
                          "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                          "max_position_embeddings": 131072, "vocab_size": 262208, "tie_word_embeddings": true})",
      .stop_tokens = {"<end_of_turn>"},
      .build = build,
      .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
