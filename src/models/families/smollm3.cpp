// SmolLM3: Llama with no RoPE in every fourth layer.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"

namespace sluice::models {
namespace {

int window_of(const Builder& b, int layer) {
  const Config& config = b.config;
  const bool slides = config.has("layer_types")
                          ? !b.full_attention_layers("sliding_attention", 1)[layer]
                          : config.flag("use_sliding_window") && !uses_rope(config, layer);
  return slides ? config.count("sliding_window") : 0;
}

void build(Builder& b) {
  SelfAttention attention{
      .heads = b.heads(), .bias = b.attention_bias(), .interleaved_rope = b.weights.is_gguf()};
  const RotaryEmbedding rotary = b.rotary(attention.heads.head_dim);
  const auto attend = [&](Value x, const std::string& layer, int i) {
    attention.rotary = uses_rope(b.config, i) ? rotary : RotaryEmbedding{};
    attention.window = window_of(b, i);
    return b.self_attention(x, layer + "self_attn.", attention);
  };
  build_decoder(b, attend, dense_mlp(b));
}

void translate_gguf_config(Config& config, const Weights&) {
  config.copy("no_rope_layers", config, "attention.rope_pattern");
}

}  // namespace

Family smollm3_family() {
  return {.types = {"smollm3"},
          .gguf_architectures = {"smollm3"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 2000000,
                          "num_key_value_heads": 4, "max_position_embeddings": 32768,
                          "vocab_size": 128256, "tie_word_embeddings": true})",
          .build = build,
          .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
