// Qwen3.5's text model, dense or MoE: three Gated DeltaNet layers per gated attention layer.
#include <cmath>

#include "models/families/family.h"
#include "models/families/vision_towers.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

constexpr int kMaxDeltaSize = 1 << 12;

Value gated_attention(Builder& b, Value x, const std::string& prefix, const RotaryEmbedding& rotary) {
  const AttentionHeads heads = b.heads();
  // Each head's rows of q_proj are its query, then its gate.
  const LinearWeights fused = b.load_linear(prefix + "q_proj", 2 * heads.num_heads * heads.head_dim, x.width);
  const auto half = [&](int which) {
    std::vector<int> rows = index_range(0, heads.num_heads * heads.head_dim);
    for (int& row : rows) row += (row / heads.head_dim + which) * heads.head_dim;
    return b.apply(fused.select_outputs(rows), x);
  };
  Value queries = half(0);
  const Value gate = half(1);
  Value keys = b.linear(x, prefix + "k_proj", heads.num_kv_heads * heads.head_dim);
  const Value values = b.linear(x, prefix + "v_proj", heads.num_kv_heads * heads.head_dim);
  queries = b.rope(b.rms_norm(queries, prefix + "q_norm", heads.head_dim), rotary);
  keys = b.rope(b.rms_norm(keys, prefix + "k_norm", heads.head_dim), rotary);
  const op::Attention attend{b.write_kv_cache(keys, values, heads, 0),
                             1 / std::sqrt(static_cast<float>(heads.head_dim))};
  return b.linear(b.glu(Activation::kSigmoid, gate, b.graph.add(attend, {queries})), prefix + "o_proj",
                  x.width);
}

// op::GatedDelta, like transformers, groups the value heads that share a key head (k0 k0 k1 k1). llama.cpp's
// converter tiles them instead (k0 k1 k0 k1), so every per-value-head tensor of a GGUF file is permuted back.
class ValueHeadPermutation {
 public:
  ValueHeadPermutation(const op::GatedDelta& delta, bool is_gguf)
      : key_heads_(is_gguf ? delta.key_heads : delta.value_heads), value_heads_(delta.value_heads) {}

  bool is_permuted() const { return key_heads_ != value_heads_; }

  // The stored index of each element: `skip` unpermuted ones, then `width` for each value head.
  std::vector<int> stored_indices(int width, int skip = 0) const {
    std::vector<int> stored_indices = index_range(0, skip + value_heads_ * width);
    const int sharing = value_heads_ / key_heads_;
    for (int i = 0; i < value_heads_ * width; ++i) {
      const int head = i / width;
      stored_indices[skip + i] = skip + (head % sharing * key_heads_ + head / sharing) * width + i % width;
    }
    return stored_indices;
  }

  std::vector<float> restore(const std::vector<float>& stored, int width, int skip = 0) const {
    std::vector<float> values;
    for (const int index : stored_indices(width, skip)) values.push_back(stored[index]);
    return values;
  }

  LinearWeights restore_outputs(const LinearWeights& stored, int width, int skip = 0) const {
    return is_permuted() ? stored.unpermuted(stored_indices(width, skip)) : stored;
  }

  // Quantization blocks run along the input dimension, so the activations are permuted instead of the
  // weights.
  LinearWeights restore_inputs(LinearWeights stored, int width) const {
    if (!is_permuted()) return stored;
    const std::vector<int> columns = stored_indices(width);
    stored.column_order.resize(columns.size());
    for (int input = 0; input < std::ssize(columns); ++input) stored.column_order[columns[input]] = input;
    return stored;
  }

 private:
  int key_heads_;
  int value_heads_;
};

op::GatedDelta delta_shape(const Config& config) {
  op::GatedDelta delta{.key_heads = config.integer("linear_num_key_heads", 1, kMaxDeltaSize),
                       .value_heads = config.integer("linear_num_value_heads", 1, kMaxDeltaSize),
                       .key_dim = config.integer("linear_key_head_dim", 1, kMaxDeltaSize),
                       .value_dim = config.integer("linear_value_head_dim", 1, kMaxDeltaSize)};
  if (delta.value_heads % delta.key_heads != 0)
    config.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  return delta;
}

Value gated_delta_net(Builder& b, Value x, const std::string& prefix) {
  op::GatedDelta delta = delta_shape(b.config);
  const ValueHeadPermutation order(delta, b.weights.is_gguf());
  const int heads = delta.value_heads;
  const int dim = delta.value_dim;
  const int keys = 2 * delta.key_heads * delta.key_dim;  // queries and keys
  const auto project = [&](const char* module, int width, int skip) {
    return b.apply(
        order.restore_outputs(b.load_linear(prefix + module, skip + heads * width, x.width), width, skip), x);
  };
  Value qkv = project("in_proj_qkv", dim, keys);
  const Value gate = project("in_proj_z", dim, 0);
  const Value decay = project("in_proj_a", 1, 0);
  const Value beta = project("in_proj_b", 1, 0);

  const int kernel_size = b.config.integer("linear_conv_kernel_dim", 2, op::CausalConv::kMaxTaps);
  const std::vector<float> filters = b.weights.floats(prefix + "conv1d.weight", {qkv.width, 1, kernel_size});
  qkv = b.graph.add(
      op::CausalConv{kernel_size, order.restore(filters, dim * kernel_size, keys * kernel_size)}, {qkv});

  delta.decay_rate = order.restore(b.weights.floats(prefix + "A_log", {heads}), 1);
  for (float& rate : delta.decay_rate)
    rate = b.weights.is_gguf() ? -rate : std::exp(rate);  // GGUF has -exp(A_log)
  delta.dt_bias = order.restore(b.weights.floats(prefix + "dt_bias", {heads}), 1);
  Value y = b.graph.add(std::move(delta), {qkv, decay, beta});
  // Unlike this family's other norms, it uses weight and not 1 + weight.
  y = b.graph.add(b.rms(dim, b.weights.floats(prefix + "norm.weight", {dim})), {y});
  y = b.glu(Activation::kSilu, gate, y);
  return b.apply(order.restore_inputs(b.load_linear(prefix + "out_proj", x.width, y.width), dim), y);
}

Value feed_forward(Builder& b, Value x, const std::string& prefix) {
  const Config& config = b.config;
  const Activation activation = b.activation("hidden_act");
  if (!config.word("model_type").starts_with("qwen3_5_moe"))
    return b.mlp(x, prefix, config.size("intermediate_size"), activation);
  const int count = config.size("num_experts");
  const Value router_logits = b.linear(x, prefix + "gate", count);
  const Value shared_gate = b.linear(x, prefix + "shared_expert_gate", 1);
  Value shared =
      b.mlp(x, prefix + "shared_expert.", config.size("shared_expert_intermediate_size"), activation);
  shared = b.glu(Activation::kSigmoid, shared_gate, shared);
  const Value routing =
      b.graph.add(op::TopKRouter{config.integer("num_experts_per_tok", 1, count)}, {router_logits});
  auto experts = b.load_experts(prefix + "experts.", count, config.size("moe_intermediate_size"), x.width);
  return b.add(b.graph.add(op::Experts{std::move(experts), {activation}}, {x, routing}), shared);
}

// Interleaved M-RoPE: a head's rotary pairs cycle through the temporal, height and width positions.
RotaryEmbedding multimodal_rotary(Builder& b) {
  RopeSettings settings = read_rope(b.config, b.heads().head_dim, b.max_model_len);
  b.max_context = settings.max_context;
  const Config parameters = b.config.child("rope_parameters");
  const std::vector<double> sections =
      parameters.has("mrope_section") ? parameters.numbers("mrope_section") : std::vector<double>{11, 11, 10};
  if (sections.size() != 3) parameters.refuse("mrope_section", "three numbers");
  op::MRope mrope{std::move(settings.cos_sin)};
  for (int pair = 0; pair < std::ssize(mrope.angles.frequencies); ++pair)
    mrope.axes.push_back(static_cast<op::MRope::Axis>(pair < 3 * sections[pair % 3] ? pair % 3 : 0));
  return {b.graph.add(std::move(mrope)), settings.rope};
}

void build(Builder& b) {
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full =
      b.full_attention_layers("linear_attention", b.config.size("full_attention_interval", 4));
  const RotaryEmbedding rotary = b.is_multimodal ? multimodal_rotary(b) : b.rotary(b.heads().head_dim);
  Value x = b.embed();
  if (b.is_multimodal) x = b.graph.add(op::MergeEmbeddings{}, {x});
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    const Value normed = b.rms_norm(x, layer + "input_layernorm");
    x = b.add(x, is_full[i] ? gated_attention(b, normed, layer + "self_attn.", rotary)
                            : gated_delta_net(b, normed, layer + "linear_attn."));
    x = b.add(x, feed_forward(b, b.rms_norm(x, layer + "post_attention_layernorm"), layer + "mlp."));
  }
  b.lm_head(b.rms_norm(x, "norm"));
}

void translate_gguf_config(Config& config, const Weights&) {
  config.copy("linear_conv_kernel_dim", config, "ssm.conv_kernel");
  config.copy("linear_key_head_dim", config, "ssm.state_size");
  config.copy("linear_num_key_heads", config, "ssm.group_count");
  config.copy("linear_num_value_heads", config, "ssm.time_step_rank");
  config.set_number("linear_value_head_dim",
                    config.positive("ssm.inner_size") / config.size("ssm.time_step_rank"));
  config.set_number("partial_rotary_factor",
                    config.positive("rope.dimension_count") / config.size("attention.key_length"));
  config.copy("shared_expert_intermediate_size", config, "expert_shared_feed_forward_length");
}

}  // namespace

Family qwen3_5_family() {
  return {.types = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe"},
          .gguf_architectures = {"qwen35", "qwen35moe"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "head_dim": 256,
                          "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                          "linear_value_head_dim": 128, "max_position_embeddings": 32768, "vocab_size": 248320})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .load_vision_tower = load_qwen3_5_vision_tower};
}

}  // namespace sluice::models
