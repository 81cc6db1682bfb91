// Qwen2; Qwen3, which drops the attention biases and adds QK-norm; and Qwen3-MoE.
#include <algorithm>

#include "models/families/family.h"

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

int expert_count(const Config& config, int layer) {
  const std::vector<double> dense_layers = config.numbers("mlp_only_layers");
  const bool is_sparse = config.word("model_type") == "qwen3_moe" &&
                         std::ranges::count(dense_layers, layer) == 0 &&
                         (layer + 1) % config.size("decoder_sparse_step", 1) == 0;
  return is_sparse ? config.count(config.has("num_local_experts") ? "num_local_experts" : "num_experts") : 0;
}

Value feed_forward(Builder& b, Value x, int layer) {
  const Config& config = b.config;
  const std::string prefix = layer_prefix(layer) + "mlp.";
  const Activation activation = b.activation("hidden_act");
  const int count = expert_count(config, layer);
  if (count == 0) return b.mlp(x, prefix, config.size("intermediate_size"), activation);
  const Value routing = b.graph.add(
      op::TopKRouter{config.integer("num_experts_per_tok", 1, count), config.flag("norm_topk_prob")},
      {b.linear(x, prefix + "gate", count)});
  auto experts = b.load_experts(prefix + "experts.", count, config.size("moe_intermediate_size"), x.width);
  return b.graph.add(op::Experts{std::move(experts), {activation}}, {x, routing});
}

void build(Builder& b) {
  const std::string type = b.config.word("model_type");
  Config overrides = b.config;
  if (type == "qwen3" && !overrides.has("head_dim")) overrides.set_number("head_dim", 128);
  SelfAttention attention{
      .heads = b.heads(overrides),
      .bias = type == "qwen2" || b.config.flag("attention_bias") ? Bias::kRequired : Bias::kOptional,
      .qk_norm = type != "qwen2"};
  attention.rotary = b.rotary(attention.heads.head_dim);
  Value x = b.embed();
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    attention.window = window_of(b, i);
    x = b.add(x, b.self_attention(b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", attention));
    x = b.add(x, feed_forward(b, b.rms_norm(x, layer + "post_attention_layernorm"), i));
  }
  b.lm_head(b.rms_norm(x, "norm"));
}

void translate_gguf_config(Config& config, const Weights&) { config.set_flag("norm_topk_prob", true); }

}  // namespace

Family qwen_family() {
  return {
      .types = {"qwen2", "qwen3", "qwen3_moe"},
      .gguf_architectures = {"qwen2", "qwen3", "qwen3moe"},
      .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096,
                          "max_window_layers": 28, "max_position_embeddings": 32768, "vocab_size": 151936,
                          "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768})",
      .build = build,
      .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
