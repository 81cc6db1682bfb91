// gpt-oss: alternating sliding-window and full attention, attention sinks, and MoE with a clamped SwiGLU.
#include "models/families/family.h"

namespace sluice::models {
namespace {

constexpr double kAlpha = 1.702;  // built into Gating

// One projection of every expert, as OpenAI lays it out: in MXFP4, or else transposed.
std::vector<LinearWeights> load_stacked_experts(const Builder& b, const std::string& name, int count,
                                                int outputs, int inputs) {
  std::vector<LinearWeights> experts;
  // transformers, saving a model that it read from MXFP4, can repeat the suffix in the names.
  const std::string packed = b.weights.has(name + "_blocks_blocks") ? name + "_blocks" : name;
  if (b.weights.has(packed + "_blocks")) {
    const LinearWeights stack = b.load_stacked(packed, name + "_bias", count, outputs, inputs);
    for (int i = 0; i < count; ++i) experts.push_back(stack.select_outputs(i * outputs, outputs));
    return experts;
  }
  const Tensor weights = b.weights.tensor(name, {count, inputs, outputs});
  const std::vector<float> biases = b.weights.floats(name + "_bias", {count, outputs});
  for (int i = 0; i < count; ++i) {
    const auto bias = biases.begin() + ptrdiff_t{i} * outputs;
    experts.push_back({{transposed_matrix(weights, i), {bias, bias + outputs}}});
  }
  return experts;
}

std::vector<op::Experts::Expert> read_experts(const Builder& b, const std::string& prefix, int count,
                                              int hidden_size) {
  const int intermediate_size = b.config.size("intermediate_size");
  if (b.weights.is_gguf() || b.weights.has(prefix + "0.gate_proj")) {
    return b.load_experts(prefix, count, intermediate_size, hidden_size, Bias::kRequired);
  }
  const std::vector<LinearWeights> gate_up =
      load_stacked_experts(b, prefix + "gate_up_proj", count, 2 * intermediate_size, hidden_size);
  const std::vector<LinearWeights> down =
      load_stacked_experts(b, prefix + "down_proj", count, hidden_size, intermediate_size);
  std::vector<op::Experts::Expert> experts;
  experts.reserve(count);
  for (int i = 0; i < count; ++i) {
    // Gate and up rows are interleaved.
    experts.push_back({gate_up[i].select_outputs(0, intermediate_size, 2).projection,
                       gate_up[i].select_outputs(1, intermediate_size, 2).projection, down[i].projection});
  }
  return experts;
}

Value moe_block(Builder& b, Value x, const std::string& prefix) {
  const Config& config = b.config;
  const int count = config.size(config.has("num_local_experts") ? "num_local_experts" : "num_experts");
  const Value routing = b.graph.add(op::TopKRouter{config.integer("num_experts_per_tok", 1, count)},
                                    {b.linear(x, prefix + "router", count, Bias::kRequired)});
  const Gating gating{.limit = static_cast<float>(config.positive("swiglu_limit"))};
  return b.graph.add(op::Experts{read_experts(b, prefix + "experts.", count, x.width), gating}, {x, routing});
}

void build(Builder& b) {
  const Config& config = b.config;
  if (static_cast<float>(config.positive("swiglu_alpha", kAlpha)) != static_cast<float>(kAlpha)) {
    config.refuse("swiglu_alpha", "1.702", "use another model");
  }
  const std::vector<bool> is_full = b.full_attention_layers("sliding_attention", 2);
  SelfAttention attention{.heads = b.heads(),
                          .bias = config.flag("attention_bias", true) ? Bias::kRequired : Bias::kOptional};
  attention.rotary = b.rotary(attention.heads.head_dim);
  Value x = b.embed();
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    b.layer_inputs.push_back(x);
    attention.window = is_full[i] ? 0 : config.count("sliding_window");
    attention.sinks = b.weights.floats(layer + "self_attn.sinks", {attention.heads.num_heads});
    x = b.add(x, b.self_attention(b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", attention));
    x = b.add(x, moe_block(b, b.rms_norm(x, layer + "post_attention_layernorm"), layer + "mlp."));
  }
  b.layer_inputs.push_back(x);
  b.lm_head(b.rms_norm(x, "norm"));
}

void translate_gguf_config(Config& config, const Weights&) {
  config.copy("intermediate_size", config, "expert_feed_forward_length");
  // Most GGUF files predate the yarn_truncate key, and gpt-oss needs it false.
  Config scaling = config.child("rope_scaling");
  scaling.set_flag("truncate", scaling.flag("truncate", false));
  if (!scaling.has("rope_type")) scaling.set_word("rope_type", "default");
  config.set_child("rope_scaling", scaling);
}

}  // namespace

Family gpt_oss_family() {
  return {
      .types = {"gpt_oss"},
      .gguf_architectures = {"gpt-oss"},
      .defaults = R"({"rms_norm_eps": 1e-5, "rope_theta": 150000, "sliding_window": 128, "swiglu_limit": 7,
                          "num_key_value_heads": 8, "head_dim": 64, "num_experts_per_tok": 4,
                          "max_position_embeddings": 131072, "vocab_size": 201088})",
      .stop_tokens = {"<|return|>", "<|call|>"},
      .build = build,
      .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
