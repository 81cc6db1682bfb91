#include "models/qwen_hybrid.h"

#include <cmath>
#include <utility>
#include <vector>

namespace sluice::models {
namespace {

constexpr int kMaxDeltaSize = 1 << 12;

// op::GatedDelta, like transformers, groups the value heads that share a key head (k0 k0 k1 k1). llama.cpp's
// converter tiles Qwen3.5's instead (k0 k1 k0 k1), so every per-value-head tensor of such a file is permuted
// back.
class ValueHeadPermutation {
 public:
  ValueHeadPermutation(const op::GatedDelta& delta, bool is_tiled)
      : key_heads_(is_tiled ? delta.key_heads : delta.value_heads), value_heads_(delta.value_heads) {}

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

struct DeltaInputs {
  Value qkv;
  Value gate;
  Value decay;
  Value beta;
};

DeltaInputs project_separately(Builder& b, Value x, const std::string& prefix, const op::GatedDelta& delta,
                               const ValueHeadPermutation& order) {
  const auto project = [&](const char* module, int width, int skip) {
    const LinearWeights stored = b.load_linear(prefix + module, skip + delta.value_heads * width, x.width);
    return b.apply(order.restore_outputs(stored, width, skip), x);
  };
  return {project("in_proj_qkv", delta.value_dim, 2 * delta.key_heads * delta.key_dim),
          project("in_proj_z", delta.value_dim, 0), project("in_proj_a", 1, 0), project("in_proj_b", 1, 0)};
}

// Of a layer whose outputs are `groups` equal runs: for each part in turn, `count` rows from `first` of every
// run.
LinearWeights ungroup(const LinearWeights& fused, int groups,
                      std::initializer_list<std::pair<int, int>> parts) {
  const int run = fused.projection.weight->rows() / groups;
  std::vector<int> rows;
  for (const auto& [first, count] : parts) {
    for (int i = 0; i < groups * count; ++i) rows.push_back(i / count * run + first + i % count);
  }
  return fused.select_outputs(rows);
}

DeltaInputs project_fused(Builder& b, Value x, const std::string& prefix, const op::GatedDelta& delta) {
  const int groups = delta.key_heads;
  const int key = delta.key_dim;
  const int heads = delta.value_heads / groups;
  const int values = heads * delta.value_dim;
  DeltaInputs inputs;
  if (b.weights.has(prefix + "in_proj_qkv")) {  // llama.cpp's converter now splits this one
    inputs.qkv = b.linear(x, prefix + "in_proj_qkv", groups * (2 * key + values));
    inputs.gate = b.linear(x, prefix + "in_proj_z", groups * values);
  } else {
    const LinearWeights qkvz = b.load_linear(prefix + "in_proj_qkvz", 2 * groups * (key + values), x.width);
    inputs.qkv = b.apply(ungroup(qkvz, groups, {{0, key}, {key, key}, {2 * key, values}}), x);
    inputs.gate = b.apply(ungroup(qkvz, groups, {{2 * key + values, values}}), x);
  }
  const LinearWeights ba = b.load_linear(prefix + "in_proj_ba", 2 * delta.value_heads, x.width);
  inputs.decay = b.apply(ungroup(ba, groups, {{heads, heads}}), x);
  inputs.beta = b.apply(ungroup(ba, groups, {{0, heads}}), x);
  return inputs;
}

}  // namespace

Value gated_attention(Builder& b, Value x, const std::string& prefix, const RotaryEmbedding& rotary) {
  return gated_attention(
      b, x, prefix, [&](const Qkv& qkv) { return b.attend(qkv, {.heads = b.heads(), .rotary = rotary}); });
}

Value gated_attention(Builder& b, Value x, const std::string& prefix,
                      const std::function<Value(const Qkv&)>& attend) {
  const int num_heads = b.heads().num_heads;
  const int dim = b.heads().head_dim;
  // Each head's rows of q_proj are its query, then its gate.
  const LinearWeights fused = b.load_linear(prefix + "q_proj", 2 * num_heads * dim, x.width);
  const Value queries = b.apply(ungroup(fused, num_heads, {{0, dim}}), x);
  const Value gate = b.apply(ungroup(fused, num_heads, {{dim, dim}}), x);
  const Value keys = b.linear(x, prefix + "k_proj", b.heads().num_kv_heads * dim);
  const Value values = b.linear(x, prefix + "v_proj", keys.width);
  const Value attn_output = attend(b.qk_norm({queries, keys, values}, prefix, dim));
  return b.linear(b.glu(Activation::kSigmoid, gate, attn_output), prefix + "o_proj", x.width);
}

Value gated_delta_net(Builder& b, Value x, const std::string& prefix, DeltaProjections projections,
                      Activation output_gate) {
  if (b.activation("hidden_act") != Activation::kSilu)  // it follows the convolution
    b.config.refuse("hidden_act", "silu", "use another model");
  op::GatedDelta delta = delta_shape(b.config);
  const bool is_fused = projections == DeltaProjections::kFused;
  const ValueHeadPermutation order(delta, b.weights.is_gguf() && !is_fused);
  const int heads = delta.value_heads;
  const int dim = delta.value_dim;
  const int keys = 2 * delta.key_heads * delta.key_dim;  // queries and keys
  auto [qkv, gate, decay, beta] =
      is_fused ? project_fused(b, x, prefix, delta) : project_separately(b, x, prefix, delta, order);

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
  y = b.glu(output_gate, gate, y);
  return b.apply(order.restore_inputs(b.load_linear(prefix + "out_proj", x.width, y.width), dim), y);
}

void translate_gguf_hybrid_config(Config& config, const Weights&) {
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

}  // namespace sluice::models
