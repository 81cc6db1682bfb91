#include "models/builder.h"

#include <algorithm>
#include <utility>

#include "graph/output_names.h"

namespace sluice::models {
namespace {

template <typename Number>
std::vector<Number> gather(const std::vector<Number>& values, const std::vector<int>& indices) {
  std::vector<Number> result;
  if (values.empty()) return result;
  result.reserve(indices.size());
  for (const int index : indices) result.push_back(values[index]);
  return result;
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

Activation Builder::activation(std::string_view key) const {
  const std::string name = config.word(key);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGeluErf;
  if (name == "relu") return Activation::kRelu;
  if (name == "relu2") return Activation::kRelu2;
  config.refuse(key, "silu, gelu, gelu_new, gelu_pytorch_tanh, relu or relu2", "use another model");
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

Value Builder::soft_cap(Value x, double cap) {
  return cap == 0 ? x : scale(activate(Activation::kTanh, scale(x, 1 / cap)), cap);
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

op::Norm Builder::load_rms_norm(const std::string& module, int width) const {
  std::vector<float> weight = weights.floats(module + ".weight", {width});
  for (float& value : weight) value += norm_offset;
  return rms(width, std::move(weight));
}

Value Builder::rms_norm(Value x, const std::string& module, int width) {
  return graph.add(load_rms_norm(module, width), {x});
}

Value Builder::layer_norm(Value x, const std::string& module, double epsilon, Bias bias) {
  const bool is_legacy = weights.has(module + ".gamma");  // the original BERT checkpoints' names
  op::Norm norm{.width = x.width,
                .epsilon = static_cast<float>(epsilon),
                .weight = weights.floats(module + (is_legacy ? ".gamma" : ".weight"), {x.width}),
                .centre = true};
  const std::string bias_name = module + (is_legacy ? ".beta" : ".bias");
  if (bias == Bias::kRequired || weights.has(bias_name)) norm.bias = weights.floats(bias_name, {x.width});
  return graph.add(std::move(norm), {x});
}

Value Builder::mlp(Value x, const std::string& prefix, int intermediate_size, const Gating& gating) {
  const Value gate = linear(x, prefix + "gate_proj", intermediate_size);
  const Value up = linear(x, prefix + "up_proj", intermediate_size);
  return linear(graph.add(op::Glu{gating}, {gate, up}), prefix + "down_proj", x.width);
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

void Builder::lm_head(Value x, double logit_scale) {
  if (is_pooling) return;
  graph.add_output(kHiddenStates, x);
  // As in transformers, a stored lm_head counts for more than the flag, which wrappers often leave at its
  // default.
  x = config.flag("tie_word_embeddings") && !weights.has("lm_head")
          ? apply({{embeddings_}, {}, {"lm_head", x.width, embeddings_->rows()}}, x)
          : linear(x, "lm_head", embeddings_->rows());
  soft_cap(scale(x, logit_scale), config.positive_or_zero("final_logit_softcapping"));
}

std::string layer_prefix(int layer) { return "layers." + std::to_string(layer) + "."; }

std::vector<int> index_range(int first, int count, int step) {
  std::vector<int> indices(count);
  for (int i = 0; i < count; ++i) indices[i] = first + i * step;
  return indices;
}

}  // namespace sluice::models
