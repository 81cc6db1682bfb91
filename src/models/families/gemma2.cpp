// Gemma 2: alternating sliding-window and full attention, with soft caps on the attention scores and the
// logits.
#include <cmath>

#include "models/decoder.h"
#include "models/families/family.h"

namespace sluice::models {
namespace {

void build(Builder& b) {
  const Config& config = b.config;
  if (config.flag("use_bidirectional_attention"))
    config.refuse("use_bidirectional_attention", "false", "use a model that generates text");
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full = b.full_attention_layers("sliding_attention", 2);
  SelfAttention attention{
      .heads = b.heads(),
      .scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar"))),
      .bias = b.attention_bias(),
      .soft_cap = static_cast<float>(config.positive_or_zero("attn_logit_softcapping"))};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const auto attend = [&](Value x, const std::string& layer, int i) {
    attention.window = is_full[i] ? 0 : config.count("sliding_window");
    return b.self_attention(x, layer + "self_attn.", attention);
  };
  Value x = b.embed();
  x = sandwich_norm_layers(b, b.scale(x, std::sqrt(x.width)), attend, dense_mlp(b, "hidden_activation"));
  b.lm_head(b.rms_norm(x, "norm"));
}

// GGUF files omit query_pre_attn_scalar. It is head_dim in every model but the 27B, which has 46 layers.
void translate_gguf_config(Config& config, const Weights&) {
  config.set_number("query_pre_attn_scalar",
                    config.size("block_count") == 46
                        ? config.positive("embedding_length") / config.size("attention.head_count")
                        : config.size("attention.key_length"));
}

}  // namespace

Family gemma2_family() {
  return {.types = {"gemma2"},
          .gguf_architectures = {"gemma2"},
          .defaults = R"({"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
                          "rope_theta": 10000, "sliding_window": 4096, "query_pre_attn_scalar": 256,
                          "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
                          "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                          "max_position_embeddings": 8192, "vocab_size": 256000,
                          "tie_word_embeddings": true})",
          .stop_tokens = {"<end_of_turn>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
