// Qwen3-VL's text model, dense or MoE: Qwen3 with M-RoPE and DeepStack, which adds features from inside the
// vision tower to the first layers' outputs.
#include <utility>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/families/vision_towers.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

Value feed_forward(Builder& b, Value x, int index) {
  const std::string layer = layer_prefix(index);
  if (b.config.word("model_type") != "qwen3_vl_moe_text" || !is_qwen_moe_layer(b.config, index))
    return dense_mlp(b)(x, layer, index);
  const Moe moe = softmax_moe(b, "num_experts", "moe_intermediate_size");
  const Value routing = route(b, x, layer + "mlp.", moe);
  auto experts = load_transposed_experts(b, layer + "mlp.experts.", moe, x.width, false);
  return b.graph.add(op::Experts{std::move(experts), moe.gating}, {x, routing});
}

// An image token's embedding, then its features for each of the first layers. Zeros for text.
Value image_features(Builder& b, Value x) {
  const Value zeros = b.scale(b.graph.add(op::Columns{std::vector<int>(b.image_embeds_width)}, {x}), 0);
  return b.graph.add(op::MergeEmbeddings{}, {zeros});
}

void build(Builder& b) {
  SelfAttention attention{.heads = b.heads(), .bias = b.attention_bias(), .qk_norm = true};
  const int head_dim = attention.heads.head_dim;
  attention.rotary = b.is_multimodal ? b.mrope(head_dim, {24, 20, 20}) : b.rotary(head_dim);
  Value x = b.embed();
  const Value features = b.image_embeds_width > x.width ? image_features(b, x) : Value{};
  if (b.is_multimodal) x = b.graph.add(op::MergeEmbeddings{}, {x});
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    b.layer_inputs.push_back(x);
    x = b.add(x, b.self_attention(b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", attention));
    x = b.add(x, feed_forward(b, b.rms_norm(x, layer + "post_attention_layernorm"), i));
    if (i + 1 < features.width / x.width)
      x = b.add(x, b.graph.add(op::Columns{index_range((i + 1) * x.width, x.width)}, {features}));
  }
  b.layer_inputs.push_back(x);
  b.lm_head(b.rms_norm(x, "norm"));
}

void standardize_config(Config& config) {
  accept_aliases(config, "num_experts", {"num_local_experts"});
  if (config.word("model_type") == "qwen3_vl_text") config.default_to(Config(R"({"head_dim": 128})", ""));
}

}  // namespace

Family qwen3_vl_family() {
  return {.types = {"qwen3_vl_text", "qwen3_vl_moe_text"},
          .gguf_architectures = {"qwen3vl", "qwen3vlmoe"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 500000,
                          "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
                          "max_position_embeddings": 128000, "vocab_size": 151936})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .load_vision_tower = load_qwen3_vl_vision_tower,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
