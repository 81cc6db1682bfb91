#include "models/builder.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "graph/output_names.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// Far above any model's, and low enough that no product of them overflows.
constexpr int kMaxLayers = 1 << 10;
constexpr int kMaxHeads = 1 << 12;
constexpr int kMaxHeadDim = 1 << 12;

template <typename Number>
std::vector<Number> gather(const std::vector<Number>& values, const std::vector<int>& indices) {
  std::vector<Number> result;
  if (values.empty()) return result;
  result.reserve(indices.size());
  for (const int index : indices) result.push_back(values[index]);
  return result;
}

// Permutes each head's rows from interleaved (GPT-J-style) RoPE pairs to the NeoX-style halves of op::Rope.
LinearWeights deinterleave_rope(const LinearWeights& layer, int head_dim) {
  std::vector<int> rows(layer.projection.weight->rows());
  for (int row = 0; row < std::ssize(rows); ++row) {
    const int i = row % head_dim;
    rows[row] = row - i + i % (head_dim / 2) * 2 + i / (head_dim / 2);
  }
  return layer.unpermuted(rows);
}

// GGUF stores Llama 3's RoPE scaling and Gemma 4's partial rotary factor as a divisor for each frequency.
void divide_frequencies(const std::vector<float>& divisors, std::vector<float>& frequencies) {
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (!(divisors[i] > 0))
      throw std::runtime_error("tensor rope_freqs.weight is not positive; convert the model again");
    frequencies[i] /= divisors[i];
  }
  constexpr float kNoRotation = 1e-20F;
  while (frequencies.size() > 1 && frequencies.back() < kNoRotation) frequencies.pop_back();
}

}  // namespace

LinearWeights LinearWeights::select_outputs(const std::vector<int>& rows) const {
  LinearWeights result = unpermuted(rows);
  result.lora.rows = lora.rows.empty() ? rows : gather(lora.rows, rows);
  return result;
}

LinearWeights LinearWeights::unpermuted(const std::vector<int>& rows) const {
  return {{select_rows(projection.weight, rows), gather(projection.bias, rows)}, column_order, lora};
}

LinearWeights LinearWeights::select_outputs(int first, int count, int step) const {
  LinearWeights result{{slice_rows(projection.weight, first, count, step)}, column_order, lora};
  if (!lora.module.empty()) {
    const std::vector<int> rows = index_range(first, count, step);
    result.lora.rows = lora.rows.empty() ? rows : gather(lora.rows, rows);
  }
  if (!projection.bias.empty())
    result.projection.bias = gather(projection.bias, index_range(first, count, step));
  return result;
}

Builder::Builder(const Config& config, const Weights& weights, int max_model_len)
    : config(config), weights(weights), max_model_len(max_model_len) {}

int Builder::num_layers() const { return config.integer("num_hidden_layers", 1, kMaxLayers); }

AttentionHeads Builder::heads(const Config& overrides) const {
  const auto holder = [&](const char* key) -> const Config& {
    return overrides.has(key) ? overrides : config;
  };
  const auto read = [&](const char* key, int limit, int fallback) {
    return holder(key).has(key) ? holder(key).integer(key, 1, limit) : fallback;
  };
  AttentionHeads heads{.num_heads = config.integer("num_attention_heads", 1, kMaxHeads)};
  heads.num_kv_heads = read("num_key_value_heads", kMaxHeads, heads.num_heads);
  heads.head_dim = read("head_dim", kMaxHeadDim, config.size("hidden_size") / heads.num_heads);
  if (heads.num_heads % heads.num_kv_heads != 0) {
    holder("num_key_value_heads")
        .refuse("num_key_value_heads",
                "a divisor of the " + std::to_string(heads.num_heads) + " attention heads");
  }
  if (heads.head_dim == 0 || heads.head_dim % 2 != 0 || heads.head_dim > kMaxHeadDim) {
    if (holder("head_dim").has("head_dim")) holder("head_dim").refuse("head_dim", "even");
    config.refuse("num_attention_heads", "a count that splits hidden_size into heads of an even size");
  }
  return heads;
}

Activation Builder::activation(std::string_view key) const {
  const std::string name = config.word(key);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGeluErf;
  if (name == "relu") return Activation::kRelu;
  config.refuse(key, "silu, gelu, gelu_new, gelu_pytorch_tanh or relu", "use another model");
}

std::vector<bool> Builder::full_attention_layers(std::string_view other_type, int period) const {
  const std::vector<std::string> types = config.words("layer_types");
  const int count = num_layers();
  const auto is_known = [&](const std::string& type) {
    return type == "full_attention" || type == other_type;
  };
  if (config.has("layer_types") && (std::ssize(types) < count || !std::ranges::all_of(types, is_known))) {
    config.refuse("layer_types", "full_attention or " + std::string(other_type) + " for each of the " +
                                     std::to_string(count) + " layers");
  }
  std::vector<bool> full(count);
  for (int i = 0; i < count; ++i)
    full[i] = types.empty() ? (i + 1) % period == 0 : types[i] == "full_attention";
  return full;
}

Value Builder::scale(Value x, double factor) {
  return factor == 1 ? x : graph.add(op::Scale{static_cast<float>(factor)}, {x});
}

LinearWeights Builder::load_linear(const std::string& module, int outputs, int inputs, Bias bias) const {
  StoredMatrix stored = weights.matrix(module, {outputs, inputs});
  LinearWeights layer{{std::move(stored.matrix)}, std::move(stored.column_order), {module, inputs, outputs}};
  if (bias == Bias::kRequired || weights.has(module + ".bias")) {
    layer.projection.bias = weights.floats(module + ".bias", {outputs});
  }
  return layer;
}

Value Builder::apply(LinearWeights layer, Value x) {
  if (!layer.column_order.empty()) {
    // Linear layers on one input usually have the same permutation. Reusing it lets a backend fuse them.
    if (last_permutation_.source != x.node || last_permutation_.order != layer.column_order) {
      last_permutation_ = {x.node, layer.column_order, graph.add(op::Columns{layer.column_order}, {x})};
    }
    x = last_permutation_.result;
  }
  const Value result = graph.add(op::Linear{std::move(layer.projection)}, {x});
  layer.lora.column_order = std::move(layer.column_order);
  if (!layer.lora.module.empty()) lora_targets.emplace_back(result.node, std::move(layer.lora));
  return result;
}

Value Builder::linear(Value x, const std::string& module, int outputs, Bias bias) {
  return apply(load_linear(module, outputs, x.width, bias), x);
}

op::Norm Builder::rms(int width, std::vector<float> weight) const {
  return {.width = width,
          .epsilon = static_cast<float>(config.positive("rms_norm_eps")),
          .weight = std::move(weight)};
}

Value Builder::rms_norm(Value x, const std::string& module, int width) {
  std::vector<float> weight = weights.floats(module + ".weight", {width});
  for (float& value : weight) value += norm_offset;
  return graph.add(rms(width, std::move(weight)), {x});
}

Value Builder::layer_norm(Value x, const std::string& module, double epsilon) {
  const bool is_legacy = weights.has(module + ".gamma");  // the original BERT checkpoints' names
  return graph.add(op::Norm{.width = x.width,
                            .epsilon = static_cast<float>(epsilon),
                            .weight = weights.floats(module + (is_legacy ? ".gamma" : ".weight"), {x.width}),
                            .bias = weights.floats(module + (is_legacy ? ".beta" : ".bias"), {x.width}),
                            .centre = true},
                   {x});
}

Value Builder::encoder_attention(Value queries, Value keys, Value values, const AttentionHeads& heads,
                                 float scale) {
  if (!shared_cache_) shared_cache_ = graph.add_cache({heads.num_kv_heads, heads.head_dim});
  graph.add(op::KvWrite{*shared_cache_}, {keys, values});
  return graph.add(op::MaskedAttention{{*shared_cache_, scale}}, {queries});
}

AttentionHeads Builder::mha_heads(std::string_view key, int width) const {
  const int count = config.integer(key, 1, kMaxHeads);
  if (width % count != 0) config.refuse(key, "a divisor of the width, " + std::to_string(width));
  return {count, count, width / count};
}

RotaryEmbedding Builder::rotary(int head_dim, std::string_view layer_type) {
  RopeSettings settings = read_rope(config, head_dim, max_model_len, layer_type);
  std::vector<float>& frequencies = settings.cos_sin.frequencies;
  if (layer_type != "sliding_attention" && weights.has("rope_freqs.weight")) {
    divide_frequencies(weights.floats("rope_freqs.weight", {std::ssize(frequencies)}), frequencies);
  }
  // Where RoPE is set per layer type, max_position_embeddings already includes the scaling.
  if (layer_type.empty()) max_context = settings.max_context;
  return {graph.add(std::move(settings.cos_sin)), settings.rope};
}

int Builder::write_kv_cache(Value keys, Value values, const AttentionHeads& heads, int window) {
  const int cache = graph.add_cache({heads.num_kv_heads, heads.head_dim, window});
  graph.add(op::KvWrite{cache}, {keys, values});
  return cache;
}

Value Builder::self_attention(Value x, const std::string& prefix, const SelfAttention& attention) {
  const AttentionHeads& heads = attention.heads;
  const auto project = [&](const char* module, int count) {
    const LinearWeights stored =
        load_linear(prefix + module, count * heads.head_dim, x.width, attention.bias);
    return apply(attention.interleaved_rope ? deinterleave_rope(stored, heads.head_dim) : stored, x);
  };
  Value queries = project("q_proj", heads.num_heads);
  Value keys = project("k_proj", heads.num_kv_heads);
  const Value values = linear(x, prefix + "v_proj", heads.num_kv_heads * heads.head_dim, attention.bias);
  if (attention.qk_norm) queries = rms_norm(queries, prefix + "q_norm", heads.head_dim);
  queries = rope(queries, attention.rotary);
  if (attention.qk_norm) keys = rms_norm(keys, prefix + "k_norm", heads.head_dim);
  const int cache = write_kv_cache(rope(keys, attention.rotary), values, heads, attention.window);
  const float factor =
      attention.scale > 0 ? attention.scale : 1 / std::sqrt(static_cast<float>(heads.head_dim));
  return linear(graph.add(op::Attention{cache, factor, attention.sinks}, {queries}), prefix + "o_proj",
                x.width);
}

Value Builder::mlp(Value x, const std::string& prefix, int intermediate_size, Activation activation) {
  const Value gate = linear(x, prefix + "gate_proj", intermediate_size);
  const Value up = linear(x, prefix + "up_proj", intermediate_size);
  return linear(glu(activation, gate, up), prefix + "down_proj", x.width);
}

LinearWeights Builder::load_stacked(const std::string& module, const std::string& bias, int count,
                                    int outputs, int inputs) const {
  LinearWeights stack{{weights.unpermuted_matrix(module, {count, outputs, inputs})}};
  if (!bias.empty()) stack.projection.bias = weights.floats(bias, {count, outputs});
  return stack;
}

std::vector<op::Experts::Expert> Builder::load_experts(const std::string& prefix, int count,
                                                       int intermediate_size, int hidden_size,
                                                       Bias bias) const {
  std::vector<op::Experts::Expert> experts;
  const bool has_bias = bias == Bias::kRequired;
  if (weights.has(prefix + "0.gate_proj")) {
    for (int i = 0; i < count; ++i) {
      const auto read = [&](const char* name, int outputs, int inputs) {
        const std::string module = prefix + std::to_string(i) + "." + name;
        return Projection{weights.unpermuted_matrix(module, {outputs, inputs}),
                          has_bias ? weights.floats(module + ".bias", {outputs}) : std::vector<float>()};
      };
      experts.push_back({read("gate_proj", intermediate_size, hidden_size),
                         read("up_proj", intermediate_size, hidden_size),
                         read("down_proj", hidden_size, intermediate_size)});
    }
    return experts;
  }
  const auto read = [&](const char* name, int outputs, int inputs) {
    return load_stacked(prefix + name, has_bias ? prefix + name + ".bias" : "", count, outputs, inputs);
  };
  const bool is_fused = !weights.has(prefix + "gate_proj");
  const int stride = is_fused ? 2 * intermediate_size : intermediate_size;
  const LinearWeights gates = read(is_fused ? "gate_up_proj" : "gate_proj", stride, hidden_size);
  const LinearWeights ups = is_fused ? gates : read("up_proj", stride, hidden_size);
  const LinearWeights downs = read("down_proj", hidden_size, intermediate_size);
  for (int i = 0; i < count; ++i) {
    experts.push_back({gates.select_outputs(i * stride, intermediate_size).projection,
                       ups.select_outputs((i + 1) * stride - intermediate_size, intermediate_size).projection,
                       downs.select_outputs(i * hidden_size, hidden_size).projection});
  }
  return experts;
}

Value Builder::embed(const std::string& module, int width) {
  embeddings_ = weights.unpermuted_matrix(module, {config.size("vocab_size"), width});
  return graph.add(op::Embed{embeddings_});
}

void Builder::lm_head(Value x) {
  if (is_pooling) return;
  graph.add_output(kHiddenStates, x);
  // As in transformers, a stored lm_head counts for more than the flag, which wrappers often leave at its
  // default.
  x = config.flag("tie_word_embeddings") && !weights.has("lm_head")
          ? apply({{embeddings_}, {}, {"lm_head", x.width, embeddings_->rows()}}, x)
          : linear(x, "lm_head", embeddings_->rows());
  if (const double cap = config.positive_or_zero("final_logit_softcapping"); cap > 0) {
    scale(graph.add(op::Activate{Activation::kTanh}, {scale(x, 1 / cap)}), cap);
  }
}

std::string layer_prefix(int layer) { return "layers." + std::to_string(layer) + "."; }

std::vector<int> index_range(int first, int count, int step) {
  std::vector<int> indices(count);
  for (int i = 0; i < count; ++i) indices[i] = first + i * step;
  return indices;
}

}  // namespace sluice::models
