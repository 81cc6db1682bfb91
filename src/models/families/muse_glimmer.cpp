// Muse Glimmer's text model: gated attention, and three sliding-window layers with RoPE per full-attention
// layer without it, counted from the last.
#include <cmath>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"

namespace sluice::models {
namespace {

Value gated_attention(Builder& b, Value x, const std::string& prefix, const SelfAttention& attention) {
  const int head_dim = attention.heads.head_dim;
  Qkv qkv = b.project_qkv(x, prefix, attention);
  const Value gate = b.linear(x, prefix + "gate_proj", qkv.queries.width);
  // llama.cpp's converter gives these norms weights, which hold qk_scale_factor.
  const auto norm = [&](Value y, const char* module) {
    return b.weights.is_gguf() ? b.rms_norm(y, prefix + module, head_dim) : b.graph.add(b.rms(head_dim), {y});
  };
  qkv.queries = norm(qkv.queries, "q_norm");
  qkv.keys = norm(qkv.keys, "k_norm");
  return b.linear(b.glu(Activation::kSigmoid, gate, b.attend(qkv, attention)), prefix + "o_proj", x.width);
}

void build(Builder& b) {
  const Config& config = b.config;
  const std::vector<bool> is_listed_as_full = b.full_attention_layers("sliding_attention", 1);
  SelfAttention attention{
      .heads = b.heads(), .bias = b.attention_bias(), .interleaved_rope = b.weights.is_gguf()};
  attention.scale =
      static_cast<float>(config.positive("qk_scale_factor") / std::sqrt(attention.heads.head_dim));
  const RotaryEmbedding rotary = b.rotary(attention.heads.head_dim);
  const auto attend = [&](Value x, const std::string& layer, int i) {
    const bool is_fourth = (b.num_layers() - 1 - i) % 4 == 0;
    const bool is_full = config.has("layer_types") ? is_listed_as_full[i] : is_fourth;
    attention.window = is_full ? 0 : config.count("sliding_window");
    // As in transformers, this list says only whether the layer has RoPE.
    const bool has_rope = layer_number(config, "layer_rope_theta", i, is_fourth ? 0 : 1) != 0;
    attention.rotary = has_rope ? rotary : RotaryEmbedding{};
    return gated_attention(b, x, layer + "self_attn.", attention);
  };
  Value x = b.embed();
  x = b.graph.add(b.rms(x.width), {x});
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  x = sandwich_norm_layers(b, x, attend, dense_mlp(b, "hidden_activation"), "post_norm_eps");
  b.norm_offset = 0;
  b.lm_head(b.rms_norm(x, "norm"), config.positive("output_multiplier"));
}

void translate_gguf_config(Config& config, const Weights&) {
  config.set_number("qk_scale_factor", 1);
  config.copy("output_multiplier", config, "logit_scale");
  if (config.has("layer_types")) config.copy("layer_rope_theta", config, "attention.sliding_window_pattern");
}

}  // namespace

Family muse_glimmer_family() {
  return {.types = {"muse_glimmer_text"},
          .gguf_architectures = {"muse-glimmer"},
          .defaults = R"({"hidden_activation": "silu", "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8,
                          "rope_theta": 10000, "sliding_window": 2048, "qk_scale_factor": 3.87,
                          "output_multiplier": 0.19611613513818404, "final_logit_softcapping": 20,
                          "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
                          "vocab_size": 202048})",
          .build = build,
          .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
