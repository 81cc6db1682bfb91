// Qwen2, and MiMo-7B, which is built like it; Qwen3, which drops the attention biases and adds QK-norm; and
// Qwen3-MoE.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

int window_of(const Builder& b, int layer) {
  const Config& config = b.config;
  if (!config.flag("use_sliding_window")) return 0;
  bool full = false;
  if (config.has("layer_types")) {
    full = b.full_attention_layers("sliding_attention", 1)[layer];
  } else if (config.word("model_type") != "qwen3_moe") {
    full = layer < config.count("max_window_layers");
  }
  return full ? 0 : config.count("sliding_window");
}

Value feed_forward(Builder& b, Value x, const std::string& layer, int index) {
  if (b.config.word("model_type") != "qwen3_moe" || !is_qwen_moe_layer(b.config, index))
    return dense_mlp(b)(x, layer, index);
  Moe moe = softmax_moe(b, "num_experts", "moe_intermediate_size");
  moe.router.renormalize = b.config.flag("norm_topk_prob");
  return moe_block(b, x, layer + "mlp.", moe);
}

void build(Builder& b) {
  const std::string type = b.config.word("model_type");
  const bool is_qwen3 = type.starts_with("qwen3");
  Config overrides = b.config;
  if (type == "qwen3" && !overrides.has("head_dim")) overrides.set_number("head_dim", 128);
  SelfAttention attention{.heads = b.heads(overrides),
                          .bias = is_qwen3 ? b.attention_bias() : Bias::kRequired,
                          .qk_norm = is_qwen3};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const auto attend = [&](Value x, const std::string& layer, int i) {
    attention.window = window_of(b, i);
    return b.self_attention(x, layer + "self_attn.", attention);
  };
  build_decoder(b, attend,
                [&](Value x, const std::string& layer, int i) { return feed_forward(b, x, layer, i); });
}

void standardize_config(Config& config) { config.copy("num_experts", config, "num_local_experts"); }

void translate_gguf_config(Config& config, const Weights&) { config.set_flag("norm_topk_prob", true); }

}  // namespace

Family qwen_family() {
  return {
      .types = {"qwen2", "qwen3", "qwen3_moe", "mimo"},
      .gguf_architectures = {"qwen2", "qwen3", "qwen3moe"},
      .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096,
                          "max_window_layers": 28, "max_position_embeddings": 32768, "vocab_size": 151936,
                          "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768})",
      .build = build,
      .translate_gguf_config = translate_gguf_config,
      .standardize_config = standardize_config};
}

}  // namespace sluice::models
