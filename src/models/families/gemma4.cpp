// Gemma 4's text model. Sliding-window and full-attention layers differ in head_dim. The small models have
// per-layer embeddings and share earlier KV caches in their last layers; the 26B has an MoE block beside each
// MLP.
#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "models/families/family.h"
#include "models/families/vision_towers.h"
#include "models/layer_settings.h"

namespace sluice::models {
namespace {

// Published configs size the full-attention layers with "global" keys; transformers saves per_layer_config.
Config layer_overrides(const Config& config, int layer, bool is_full) {
  if (const std::optional<Config> own = per_layer_config(config, layer)) return *own;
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
        layers_(builder.num_layers()),
        first_kv_shared_layer_(layers_ - config_.integer("num_kv_shared_layers", 0, layers_ - 1)),
        per_layer_input_size_(config_.count("hidden_size_per_layer_input")),
        activation_(builder.activation("hidden_activation")),
        is_full_(builder.full_attention_layers("sliding_attention", 6)) {
    is_full_.back() = true;  // transformers forces this too
    if (config_.word("use_bidirectional_attention") == "all") {
      config_.refuse("use_bidirectional_attention", "null or \"vision\"", "use a model that generates text");
    }
  }

  void build() {
    Value x = b_.embed();
    x = b_.scale(x, std::sqrt(x.width));
    if (b_.is_multimodal) x = b_.graph.add(op::MergeEmbeddings{}, {x});
    const Value inputs = per_layer_input_size_ > 0 ? per_layer_inputs(x) : Value{};
    for (int i = 0; i < layers_; ++i) {
      const std::string layer = layer_prefix(i);
      b_.layer_inputs.push_back(x);
      const Config overrides = layer_overrides(config_, i, is_full_[i]);
      const Value attn_output = attention(b_.rms_norm(x, layer + "input_layernorm"), i, b_.heads(overrides));
      x = b_.add(x, b_.rms_norm(attn_output, layer + "post_attention_layernorm"));
      x = b_.add(x, b_.rms_norm(feed_forward(x, i, overrides), layer + "post_feedforward_layernorm"));
      if (per_layer_input_size_ > 0) x = b_.add(x, gated_input(x, inputs, i));
      x = b_.scale(x, b_.weights.floats(layer + "layer_scalar", {1}).front());
    }
    b_.layer_inputs.push_back(x);
    b_.lm_head(b_.rms_norm(x, "norm"));
  }

 private:
  // What layers of one type share.
  struct LayerType {
    std::map<int, RotaryEmbedding> rotaries;  // by head size
    std::optional<int> last_cache;
  };

  Value per_layer_inputs(Value embedded) {
    const int vocabulary = config_.size("vocab_size");
    const int rows = config_.has("vocab_size_per_layer_input")
                         ? config_.integer("vocab_size_per_layer_input", vocabulary, Config::kMaxSize)
                         : vocabulary;
    const MatrixPtr table = b_.weights.unpermuted_matrix("embed_tokens_per_layer",
                                                         {rows, int64_t{layers_} * per_layer_input_size_});
    const Value looked_up = b_.scale(b_.graph.add(op::Embed{table}), std::sqrt(per_layer_input_size_));
    Value projected = b_.linear(embedded, "per_layer_model_projection", table->columns());
    projected = b_.scale(projected, 1 / std::sqrt(embedded.width));
    projected = b_.rms_norm(projected, "per_layer_projection_norm", per_layer_input_size_);
    return b_.scale(b_.add(projected, looked_up), std::sqrt(0.5));
  }

  Value gated_input(Value x, Value inputs, int index) {
    const std::string layer = layer_prefix(index);
    const Value input = b_.graph.add(
        op::Columns{index_range(index * per_layer_input_size_, per_layer_input_size_)}, {inputs});
    const Value gated =
        b_.glu(activation_, b_.linear(x, layer + "per_layer_input_gate", per_layer_input_size_), input);
    return b_.rms_norm(b_.linear(gated, layer + "per_layer_projection", x.width),
                       layer + "post_per_layer_input_norm");
  }

  Value attention(Value x, int index, const AttentionHeads& heads) {
    const std::string prefix = layer_prefix(index) + "self_attn.";
    const bool is_full = is_full_[index];
    LayerType& type = is_full ? full_ : sliding_;
    if (!type.rotaries.contains(heads.head_dim)) {
      type.rotaries[heads.head_dim] =
          b_.rotary(heads.head_dim, is_full ? "full_attention" : "sliding_attention");
    }
    const RotaryEmbedding& rotary = type.rotaries[heads.head_dim];
    Value queries = b_.linear(x, prefix + "q_proj", heads.num_heads * heads.head_dim);
    if (index < first_kv_shared_layer_) {
      Value keys = b_.linear(x, prefix + "k_proj", heads.num_kv_heads * heads.head_dim);
      Value values =
          is_full && config_.flag("attention_k_eq_v") ? keys : b_.linear(x, prefix + "v_proj", keys.width);
      values = b_.graph.add(b_.rms(heads.head_dim), {values});
      keys = b_.rope(b_.rms_norm(keys, prefix + "k_norm", heads.head_dim), rotary);
      type.last_cache = b_.write_kv_cache(keys, values, heads, is_full ? 0 : config_.size("sliding_window"));
    } else {
      b_.weights.skip(prefix + "[kv]_*");
    }
    if (!type.last_cache || b_.graph.caches()[*type.last_cache].head_dim != heads.head_dim) {
      config_.refuse("num_kv_shared_layers", "small enough to leave a layer of each type with its own cache");
    }
    queries = b_.rope(b_.rms_norm(queries, prefix + "q_norm", heads.head_dim), rotary);
    const op::Attention attend{*type.last_cache};
    const bool bidirectional_images =
        b_.is_multimodal && !is_full && config_.word("use_bidirectional_attention") == "vision";
    return b_.linear(b_.graph.add(bidirectional_images ? Op(op::MaskedAttention{attend}) : attend, {queries}),
                     prefix + "o_proj", x.width);
  }

  Value feed_forward(Value x, int index, const Config& overrides) {
    const std::string layer = layer_prefix(index);
    const int widening = index >= first_kv_shared_layer_ && config_.flag("use_double_wide_mlp") ? 2 : 1;
    const int intermediate_size =
        overrides.size("intermediate_size", widening * config_.size("intermediate_size"));
    Value dense = b_.mlp(b_.rms_norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp.",
                         intermediate_size, activation_);
    if (!config_.flag("enable_moe_block")) return dense;
    dense = b_.rms_norm(dense, layer + "post_feedforward_layernorm_1");
    return b_.add(dense, b_.rms_norm(moe_block(x, layer), layer + "post_feedforward_layernorm_2"));
  }

  Value moe_block(Value x, const std::string& layer) {
    const int count = config_.size("num_experts");
    std::vector<float> weight = b_.weights.floats(layer + "router.scale", {x.width});
    for (float& value : weight) value /= std::sqrt(static_cast<float>(x.width));
    const Value router_logits =
        b_.linear(b_.graph.add(b_.rms(x.width, std::move(weight)), {x}), layer + "router.proj", count);
    const Value routing = b_.graph.add(
        op::TopKRouter{.top_k = config_.integer("top_k_experts", 1, count),
                       .expert_scales = b_.weights.floats(layer + "router.per_expert_scale", {count})},
        {router_logits});
    auto experts = b_.load_experts(layer + "experts.", count, config_.size("moe_intermediate_size"), x.width);
    const Value normed = b_.rms_norm(x, layer + "pre_feedforward_layernorm_2");
    return b_.graph.add(op::Experts{std::move(experts), {activation_}}, {normed, routing});
  }

  Builder& b_;
  const Config& config_;
  int layers_;
  int first_kv_shared_layer_;
  int per_layer_input_size_;  // hidden_size_per_layer_input; 0 for none
  Activation activation_;
  std::vector<bool> is_full_;
  LayerType full_;
  LayerType sliding_;
};

void build(Builder& b) { Gemma4(b).build(); }

void translate_gguf_config(Config& config, const Weights& weights) {
  const std::vector<std::string> types = config.words("layer_types");
  if (types.empty()) config.refuse("attention.sliding_window_pattern", "a list with a flag for each layer");
  Config layers("{}", config.source());
  for (int i = 0; i < std::ssize(types); ++i) {
    const bool is_full = types[i] == "full_attention";
    Config layer("{}", config.source());
    layer.set_number("head_dim", config.size(is_full ? "attention.key_length" : "attention.key_length_swa"));
    layer.set_number("num_key_value_heads", layer_size(config, "attention.head_count_kv", i));
    layer.set_number("intermediate_size", layer_size(config, "feed_forward_length", i));
    layers.set_child(std::to_string(i), layer);
  }
  config.set_child("per_layer_config", layers);
  config.set_number("intermediate_size", layer_size(config, "feed_forward_length", 0));
  const auto first_full = static_cast<int>(std::ranges::find(types, "full_attention") - types.begin());
  config.set_flag("attention_k_eq_v", !weights.has(layer_prefix(first_full) + "self_attn.v_proj"));
  config.set_flag("enable_moe_block", config.count("expert_count") > 0);
  config.copy("top_k_experts", config, "expert_used_count");
  config.copy("num_kv_shared_layers", config, "attention.shared_kv_layers");
  config.set_number("hidden_size_per_layer_input", config.count("embedding_length_per_layer_input"));
  // In GGUF, the tensor rope_freqs carries the partial rotary factor instead.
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
      .translate_gguf_config = translate_gguf_config,
      .load_vision_tower = load_gemma4_vision_tower,
      .renames = {{".moe.experts.", ".experts."}}};
}

// The 12B, whose text model differs only in its defaults. Its GGUF files have the architecture gemma4.
Family gemma4_unified_family() {
  Family family = gemma4_family();
  family.types = {"gemma4_unified_text"};
  family.gguf_architectures = {};
  family.load_vision_tower = load_gemma4_unified_vision_tower;
  family.standardize_config = [](Config& config) {
    config.default_to(Config(R"({"sliding_window": 1024, "hidden_size_per_layer_input": 0,
                                 "use_bidirectional_attention": "vision", "max_position_embeddings": 262144})",
                             "the family's defaults"));
  };
  return family;
}

}  // namespace sluice::models
