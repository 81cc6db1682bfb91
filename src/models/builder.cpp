#include "models/builder.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "models/rope.h"

namespace sluice::models {
namespace {

// Far above any model's, and low enough that no product of them overflows.
constexpr int kMaxLayers = 1 << 10;
constexpr int kMaxHeads = 1 << 12;
constexpr int kMaxHeadDim = 1 << 12;

template <typename Number>
std::vector<Number> picked(const std::vector<Number>& values, const std::vector<int>& indices) {
  std::vector<Number> result;
  if (values.empty()) return result;
  result.reserve(indices.size());
  for (const int index : indices) result.push_back(values[index]);
  return result;
}

// Takes rows in which each head's rope pairs are side by side to the order that op::Rope expects.
Dense separate_pairs(const Dense& dense, int head_dim) {
  std::vector<int> rows(dense.projection.weight->rows());
  for (int row = 0; row < std::ssize(rows); ++row) {
    const int i = row % head_dim;
    rows[row] = row - i + i % (head_dim / 2) * 2 + i / (head_dim / 2);
  }
  return dense.restored(rows);
}

// GGUF files carry Llama 3's scaling and Gemma 4's proportion as a divisor for each frequency.
void divide_frequencies(const std::vector<float>& divisors, std::vector<float>& frequencies) {
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (!(divisors[i] > 0))
      throw std::runtime_error("tensor rope_freqs.weight is not positive; convert the model again");
    frequencies[i] /= divisors[i];
  }
  constexpr float kStill = 1e-20F;
  while (frequencies.size() > 1 && frequencies.back() < kStill) frequencies.pop_back();
}

}  // namespace

Dense Dense::outputs(const std::vector<int>& rows) const {
  Dense result = restored(rows);
  result.site.rows = site.rows.empty() ? rows : picked(site.rows, rows);
  return result;
}

Dense Dense::restored(const std::vector<int>& rows) const {
  return {{select_rows(projection.weight, rows), picked(projection.bias, rows)}, column_order, site};
}

Dense Dense::outputs(int first, int count, int step) const {
  Dense result{{slice_rows(projection.weight, first, count, step)}, column_order, site};
  if (!site.module.empty()) {
    const std::vector<int> rows = index_range(first, count, step);
    result.site.rows = site.rows.empty() ? rows : picked(site.rows, rows);
  }
  if (!projection.bias.empty())
    result.projection.bias = picked(projection.bias, index_range(first, count, step));
  return result;
}

Builder::Builder(const Config& config, const Weights& weights, int context)
    : config(config), weights(weights), context(context) {}

int Builder::layer_count() const { return config.integer("num_hidden_layers", 1, kMaxLayers); }

Heads Builder::heads(const Config& overrides) const {
  const auto holder = [&](const char* key) -> const Config& {
    return overrides.has(key) ? overrides : config;
  };
  const auto read = [&](const char* key, int most, int fallback) {
    return holder(key).has(key) ? holder(key).integer(key, 1, most) : fallback;
  };
  Heads heads{.query = config.integer("num_attention_heads", 1, kMaxHeads)};
  heads.kv = read("num_key_value_heads", kMaxHeads, heads.query);
  heads.dim = read("head_dim", kMaxHeadDim, config.size("hidden_size") / heads.query);
  if (heads.query % heads.kv != 0) {
    holder("num_key_value_heads")
        .refuse("num_key_value_heads",
                "a divisor of the " + std::to_string(heads.query) + " attention heads");
  }
  if (heads.dim == 0 || heads.dim % 2 != 0 || heads.dim > kMaxHeadDim) {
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

std::vector<bool> Builder::full_layers(std::string_view other_type, int period) const {
  const std::vector<std::string> types = config.words("layer_types");
  const int count = layer_count();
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

Dense Builder::dense(const std::string& module, int outputs, int inputs, Bias bias) const {
  StoredMatrix stored = weights.matrix(module, {outputs, inputs});
  Dense dense{{std::move(stored.matrix)}, std::move(stored.column_order), {module, inputs, outputs}};
  if (bias == Bias::kRequired || weights.has(module + ".bias")) {
    dense.projection.bias = weights.floats(module + ".bias", {outputs});
  }
  return dense;
}

Value Builder::apply(Dense dense, Value x) {
  if (!dense.column_order.empty()) {
    // Projections of one input usually share their order, and sharing its result lets them run together.
    if (last_reordering_.source != x.node || last_reordering_.order != dense.column_order) {
      last_reordering_ = {x.node, dense.column_order, graph.add(op::Columns{dense.column_order}, {x})};
    }
    x = last_reordering_.result;
  }
  const Value result = graph.add(op::Linear{std::move(dense.projection)}, {x});
  dense.site.column_order = std::move(dense.column_order);
  if (!dense.site.module.empty()) adapter_sites.emplace_back(result.node, std::move(dense.site));
  return result;
}

Value Builder::linear(Value x, const std::string& module, int outputs, Bias bias) {
  return apply(dense(module, outputs, x.width, bias), x);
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
  const bool is_old = weights.has(module + ".gamma");  // the first BERT's names
  return graph.add(op::Norm{.width = x.width,
                            .epsilon = static_cast<float>(epsilon),
                            .weight = weights.floats(module + (is_old ? ".gamma" : ".weight"), {x.width}),
                            .bias = weights.floats(module + (is_old ? ".beta" : ".bias"), {x.width}),
                            .centre = true},
                   {x});
}

Value Builder::attend_whole(Value queries, Value keys, Value values, const Heads& heads, float scale) {
  if (!shared_cache_) shared_cache_ = graph.add_cache({heads.kv, heads.dim});
  graph.add(op::KvWrite{*shared_cache_}, {keys, values});
  return graph.add(op::MaskedAttention{{*shared_cache_, scale}}, {queries});
}

Heads Builder::even_heads(std::string_view key, int width) const {
  const int count = config.integer(key, 1, kMaxHeads);
  if (width % count != 0) config.refuse(key, "a divisor of the width, " + std::to_string(width));
  return {count, count, width / count};
}

Rotary Builder::rotary(int head_dim, std::string_view layer_type) {
  RopeSettings settings = read_rope(config, head_dim, context, layer_type);
  std::vector<float>& frequencies = settings.angles.frequencies;
  if (layer_type != "sliding_attention" && weights.has("rope_freqs.weight")) {
    divide_frequencies(weights.floats("rope_freqs.weight", {std::ssize(frequencies)}), frequencies);
  }
  // Models with a rope for each layer type count their scaling in max_position_embeddings already.
  if (layer_type.empty()) max_context = settings.max_context;
  return {graph.add(std::move(settings.angles)), settings.rope};
}

int Builder::write_cache(Value keys, Value values, const Heads& heads, int window) {
  const int cache = graph.add_cache({heads.kv, heads.dim, window});
  graph.add(op::KvWrite{cache}, {keys, values});
  return cache;
}

Value Builder::self_attention(Value x, const std::string& prefix, const SelfAttention& attention) {
  const Heads& heads = attention.heads;
  const auto turned = [&](const char* module, int count) {
    const Dense stored = dense(prefix + module, count * heads.dim, x.width, attention.bias);
    return apply(attention.interleaves_pairs ? separate_pairs(stored, heads.dim) : stored, x);
  };
  Value queries = turned("q_proj", heads.query);
  Value keys = turned("k_proj", heads.kv);
  const Value values = linear(x, prefix + "v_proj", heads.kv * heads.dim, attention.bias);
  if (attention.norms_heads) queries = rms_norm(queries, prefix + "q_norm", heads.dim);
  queries = rope(queries, attention.rotary);
  if (attention.norms_heads) keys = rms_norm(keys, prefix + "k_norm", heads.dim);
  const int cache = write_cache(rope(keys, attention.rotary), values, heads, attention.window);
  const float factor = attention.scale > 0 ? attention.scale : 1 / std::sqrt(static_cast<float>(heads.dim));
  return linear(graph.add(op::Attention{cache, factor, attention.sinks}, {queries}), prefix + "o_proj",
                x.width);
}

Value Builder::mlp(Value x, const std::string& prefix, int inner, Activation activation) {
  const Value gate = linear(x, prefix + "gate_proj", inner);
  const Value up = linear(x, prefix + "up_proj", inner);
  return linear(glu(activation, gate, up), prefix + "down_proj", x.width);
}

Dense Builder::stack(const std::string& module, const std::string& bias, int count, int outputs,
                     int inputs) const {
  Dense stack{{weights.ordered_matrix(module, {count, outputs, inputs})}};
  if (!bias.empty()) stack.projection.bias = weights.floats(bias, {count, outputs});
  return stack;
}

std::vector<op::Experts::Expert> Builder::experts(const std::string& prefix, int count, int inner, int outer,
                                                  Bias bias) const {
  std::vector<op::Experts::Expert> experts;
  const bool has_bias = bias == Bias::kRequired;
  if (weights.has(prefix + "0.gate_proj")) {
    for (int i = 0; i < count; ++i) {
      const auto read = [&](const char* name, int outputs, int inputs) {
        const std::string module = prefix + std::to_string(i) + "." + name;
        return Projection{weights.ordered_matrix(module, {outputs, inputs}),
                          has_bias ? weights.floats(module + ".bias", {outputs}) : std::vector<float>()};
      };
      experts.push_back(
          {read("gate_proj", inner, outer), read("up_proj", inner, outer), read("down_proj", outer, inner)});
    }
    return experts;
  }
  const auto read = [&](const char* name, int outputs, int inputs) {
    return stack(prefix + name, has_bias ? prefix + name + ".bias" : "", count, outputs, inputs);
  };
  const bool is_fused = !weights.has(prefix + "gate_proj");
  const int stride = is_fused ? 2 * inner : inner;
  const Dense gates = read(is_fused ? "gate_up_proj" : "gate_proj", stride, outer);
  const Dense ups = is_fused ? gates : read("up_proj", stride, outer);
  const Dense downs = read("down_proj", outer, inner);
  for (int i = 0; i < count; ++i) {
    experts.push_back({gates.outputs(i * stride, inner).projection,
                       ups.outputs((i + 1) * stride - inner, inner).projection,
                       downs.outputs(i * outer, outer).projection});
  }
  return experts;
}

Value Builder::embed(const std::string& module, int width) {
  embeddings_ = weights.ordered_matrix(module, {config.size("vocab_size"), width});
  return graph.add(op::Embed{embeddings_});
}

void Builder::logits(Value x) {
  if (pools) return;
  x = config.flag("tie_word_embeddings")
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
