// Gemma 4's text model. Windowed and full layers have heads of different sizes. The small models add an input
// to every layer and let their last layers read earlier caches; the 26B runs experts beside each MLP.
#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "models/families/family.h"
#include "models/families/towers.h"

namespace sluice::models {
namespace {

// Published files give the full layers' sizes as "global" keys; transformers saves them for each layer.
Config layer_overrides(const Config& config, int layer, bool is_full) {
  const Config all = config.child("per_layer_config");
  for (const std::string& key : all.keys()) {
    const size_t zeros = std::min(key.find_first_not_of('0'), key.empty() ? 0 : key.size() - 1);
    if (key.substr(zeros) == std::to_string(layer)) return all.child(key);
  }
  Config overrides("{}", config.source());
  if (!is_full || config.has("per_layer_config")) return overrides;
  overrides.set_number("head_dim", config.size("global_head_dim", 512));
  if (config.flag("attention_k_eq_v") && config.has("num_global_key_value_heads")) {
    overrides.set_number("num_key_value_heads", config.size("num_global_key_value_heads"));
  }
  return overrides;
}

class Gemma4 {
 public:
  explicit Gemma4(Builder& builder)
      : b_(builder),
        config_(builder.config),
        layers_(builder.layer_count()),
        first_shared_(layers_ - config_.integer("num_kv_shared_layers", 0, layers_ - 1)),
        input_width_(config_.count("hidden_size_per_layer_input")),
        activation_(builder.activation("hidden_activation")),
        is_full_(builder.full_layers("sliding_attention", 6)) {
    is_full_.back() = true;  // as transformers insists
    if (config_.word("use_bidirectional_attention") == "all") {
      config_.refuse("use_bidirectional_attention", "null or \"vision\"", "use a model that generates text");
    }
  }

  void build() {
    Value x = b_.embed();
    x = b_.scale(x, std::sqrt(x.width));
    if (b_.takes_images) x = b_.graph.add(op::MergeEmbeddings{}, {x});
    const Value inputs = input_width_ > 0 ? per_layer_inputs(x) : Value{};
    for (int i = 0; i < layers_; ++i) {
      const std::string layer = layer_prefix(i);
      const Config overrides = layer_overrides(config_, i, is_full_[i]);
      const Value attended = attention(b_.rms_norm(x, layer + "input_layernorm"), i, b_.heads(overrides));
      x = b_.add(x, b_.rms_norm(attended, layer + "post_attention_layernorm"));
      x = b_.add(x, b_.rms_norm(feed_forward(x, i, overrides), layer + "post_feedforward_layernorm"));
      if (input_width_ > 0) x = b_.add(x, gated_input(x, inputs, i));
      x = b_.scale(x, b_.weights.floats(layer + "layer_scalar", {1}).front());
    }
    b_.logits(b_.rms_norm(x, "norm"));
  }

 private:
  // What layers of one type share.
  struct LayerType {
    std::map<int, Rotary> rotaries;  // by head size
    std::optional<int> last_cache;
  };

  Value per_layer_inputs(Value embedded) {
    const int vocabulary = config_.size("vocab_size");
    const int rows = config_.has("vocab_size_per_layer_input")
                         ? config_.integer("vocab_size_per_layer_input", vocabulary, Config::kMaxSize)
                         : vocabulary;
    const MatrixPtr table =
        b_.weights.ordered_matrix("embed_tokens_per_layer", {rows, int64_t{layers_} * input_width_});
    const Value looked_up = b_.scale(b_.graph.add(op::Embed{table}), std::sqrt(input_width_));
    Value projected = b_.linear(embedded, "per_layer_model_projection", table->columns());
    projected = b_.scale(projected, 1 / std::sqrt(embedded.width));
    projected = b_.rms_norm(projected, "per_layer_projection_norm", input_width_);
    return b_.scale(b_.add(projected, looked_up), std::sqrt(0.5));
  }

  Value gated_input(Value x, Value inputs, int index) {
    const std::string layer = layer_prefix(index);
    const Value input = b_.graph.add(op::Columns{index_range(index * input_width_, input_width_)}, {inputs});
    const Value gated =
        b_.glu(activation_, b_.linear(x, layer + "per_layer_input_gate", input_width_), input);
    return b_.rms_norm(b_.linear(gated, layer + "per_layer_projection", x.width),
                       layer + "post_per_layer_input_norm");
  }

  Value attention(Value x, int index, const Heads& heads) {
    const std::string prefix = layer_prefix(index) + "self_attn.";
    const bool is_full = is_full_[index];
    LayerType& type = is_full ? full_ : sliding_;
    if (!type.rotaries.contains(heads.dim)) {
      type.rotaries[heads.dim] = b_.rotary(heads.dim, is_full ? "full_attention" : "sliding_attention");
    }
    const Rotary& rotary = type.rotaries[heads.dim];
    Value queries = b_.linear(x, prefix + "q_proj", heads.query * heads.dim);
    if (index < first_shared_) {
      Value keys = b_.linear(x, prefix + "k_proj", heads.kv * heads.dim);
      Value values =
          is_full && config_.flag("attention_k_eq_v") ? keys : b_.linear(x, prefix + "v_proj", keys.width);
      values = b_.graph.add(b_.rms(heads.dim), {values});
      keys = b_.rope(b_.rms_norm(keys, prefix + "k_norm", heads.dim), rotary);
      type.last_cache = b_.write_cache(keys, values, heads, is_full ? 0 : config_.size("sliding_window"));
    }
    if (!type.last_cache || b_.graph.caches()[*type.last_cache].head_dim != heads.dim) {
      config_.refuse("num_kv_shared_layers", "small enough to leave a layer of each type with its own cache");
    }
    queries = b_.rope(b_.rms_norm(queries, prefix + "q_norm", heads.dim), rotary);
    const op::Attention attend{*type.last_cache};
    const bool sees_whole_images =
        b_.takes_images && !is_full && config_.word("use_bidirectional_attention") == "vision";
    return b_.linear(b_.graph.add(sees_whole_images ? Op(op::MaskedAttention{attend}) : attend, {queries}),
                     prefix + "o_proj", x.width);
  }

  Value feed_forward(Value x, int index, const Config& overrides) {
    const std::string layer = layer_prefix(index);
    const int widening = index >= first_shared_ && config_.flag("use_double_wide_mlp") ? 2 : 1;
    const int inner = overrides.size("intermediate_size", widening * config_.size("intermediate_size"));
    Value dense =
        b_.mlp(b_.rms_norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp.", inner, activation_);
    if (!config_.flag("enable_moe_block")) return dense;
    dense = b_.rms_norm(dense, layer + "post_feedforward_layernorm_1");
    return b_.add(dense, b_.rms_norm(experts(x, layer), layer + "post_feedforward_layernorm_2"));
  }

  Value experts(Value x, const std::string& layer) {
    const int count = config_.size("num_experts");
    std::vector<float> weight = b_.weights.floats(layer + "router.scale", {x.width});
    for (float& value : weight) value /= std::sqrt(static_cast<float>(x.width));
    const Value logits =
        b_.linear(b_.graph.add(b_.rms(x.width, std::move(weight)), {x}), layer + "router.proj", count);
    const Value route = b_.graph.add(
        op::TopKRouter{.top_k = config_.integer("top_k_experts", 1, count),
                       .expert_scales = b_.weights.floats(layer + "router.per_expert_scale", {count})},
        {logits});
    auto experts = b_.experts(layer + "experts.", count, config_.size("moe_intermediate_size"), x.width);
    const Value normed = b_.rms_norm(x, layer + "pre_feedforward_layernorm_2");
    return b_.graph.add(op::Experts{std::move(experts), {activation_}}, {normed, route});
  }

  Builder& b_;
  const Config& config_;
  int layers_;
  int first_shared_;
  int input_width_;  // of each layer's own input; 0 for none
  Activation activation_;
  std::vector<bool> is_full_;
  LayerType full_;
  LayerType sliding_;
};

void build(Builder& b) { Gemma4(b).build(); }

// A setting that the file gives once, or for each layer.
double layer_setting(const Config& config, std::string_view key, size_t layer) {
  if (!config.has_list(key)) return config.size(key);
  const std::vector<double> values = config.numbers(key);
  if (layer >= values.size()) config.refuse(key, "a list with a number for each layer");
  return values[layer];
}

void adapt_gguf(Config& config, const Weights& weights) {
  const std::vector<std::string> types = config.words("layer_types");
  if (types.empty()) config.refuse("attention.sliding_window_pattern", "a list with a flag for each layer");
  Config layers("{}", config.source());
  for (size_t i = 0; i < types.size(); ++i) {
    const bool is_full = types[i] == "full_attention";
    Config layer("{}", config.source());
    layer.set_number("head_dim", config.size(is_full ? "attention.key_length" : "attention.key_length_swa"));
    layer.set_number("num_key_value_heads", layer_setting(config, "attention.head_count_kv", i));
    layer.set_number("intermediate_size", layer_setting(config, "feed_forward_length", i));
    layers.set_child(std::to_string(i), layer);
  }
  config.set_child("per_layer_config", layers);
  config.set_number("intermediate_size", layer_setting(config, "feed_forward_length", 0));
  const auto first_full = static_cast<int>(std::ranges::find(types, "full_attention") - types.begin());
  config.set_flag("attention_k_eq_v", !weights.has(layer_prefix(first_full) + "self_attn.v_proj"));
  config.set_flag("enable_moe_block", config.count("expert_count") > 0);
  config.copy("top_k_experts", config, "expert_used_count");
  config.copy("num_kv_shared_layers", config, "attention.shared_kv_layers");
  config.set_number("hidden_size_per_layer_input", config.count("embedding_length_per_layer_input"));
  // The tensor rope_freqs gives the proportion instead.
  config.set_child("rope_parameters", Config("{}", config.source()));
}

}  // namespace

Family gemma4_family() {
  return {
      .types = {"gemma4_text"},
      .gguf_architectures = {"gemma4"},
      .defaults = R"({"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "sliding_window": 512,
                          "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
                          "rope_theta": 1000000, "rope_local_base_freq": 10000, "num_attention_heads": 8,
                          "num_key_value_heads": 4, "head_dim": 256, "hidden_size_per_layer_input": 256,
                          "num_kv_shared_layers": 0, "max_position_embeddings": 131072, "vocab_size": 262144,
                          "tie_word_embeddings": true})",
      .stop_tokens = {"<turn|>", "<|tool_response>"},
      .build = build,
      .adapt_gguf = adapt_gguf,
      .load_tower = gemma4_tower};
}

}  // namespace sluice::models
