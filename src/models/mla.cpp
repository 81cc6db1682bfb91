#include "models/mla.h"

#include <cmath>
#include <utility>

#include "models/layer_settings.h"
#include "models/moe.h"
#include "models/rope.h"
#include "models/transposed.h"

namespace sluice::models {
namespace {

// Far above any model's, and low enough that no product of two overflows.
constexpr int kMaxSize = 1 << 14;
// transformers gives this to the norms inside the layer, whatever rms_norm_eps says.
constexpr float kInnerEpsilon = 1e-6F;

// YaRN's gain on the whole score, beside the one that it puts on the rotated columns.
double yarn_gain(const Config& config) {
  const Config scaling = rope_section(config, "mscale_all_dim");
  if (scaling.word("rope_type", scaling.word("type", "default")) == "default") return 1;
  const double weight = scaling.positive_or_zero("mscale_all_dim");
  return weight == 0 ? 1
                     : std::pow(0.1 * weight * std::log(std::max(1.0, scaling.positive("factor"))) + 1, 2);
}

Value inner_norm(Builder& b, Value x, const std::string& module) {
  return b.graph.add(op::Norm{x.width, kInnerEpsilon, b.weights.floats(module + ".weight", {x.width})}, {x});
}

// `count` rows from `first` of each of the heads. Interleaved pairs are put in op::Rope's order, which
// changes no dot product.
LinearWeights rows_of_heads(const LinearWeights& layer, int heads, int first, int count,
                            bool deinterleave = false) {
  const int stride = layer.projection.weight->rows() / heads;
  std::vector<int> rows = index_range(0, heads * count);
  for (int& row : rows) {
    const int i = row % count;
    row = row / count * stride + first + (deinterleave ? i % (count / 2) * 2 + i / (count / 2) : i);
  }
  return layer.select_outputs(rows);
}

struct Absorbed {
  op::GroupedLinear into_queries;  // each head's [kv_lora_rank, nope_dim]
  op::GroupedLinear from_latent;   // and its [value_dim, kv_lora_rank]
};

Absorbed load_absorbed(const Builder& b, const std::string& prefix, const Mla& mla) {
  const int rank = mla.kv_lora_rank;
  Absorbed absorbed;
  if (b.weights.has(prefix + "k_b_proj")) {  // llama.cpp's converter has done the work
    const MatrixPtr keys = b.weights.unpermuted_matrix(prefix + "k_b_proj", {mla.heads, rank, mla.nope_dim});
    const MatrixPtr values =
        b.weights.unpermuted_matrix(prefix + "v_b_proj", {mla.heads, mla.value_dim, rank});
    for (int head = 0; head < mla.heads; ++head) {
      absorbed.into_queries.groups.push_back({slice_rows(keys, head * rank, rank)});
      absorbed.from_latent.groups.push_back({slice_rows(values, head * mla.value_dim, mla.value_dim)});
    }
    return absorbed;
  }
  const int stride = mla.nope_dim + mla.value_dim;
  const MatrixPtr fused = b.weights.unpermuted_matrix(prefix + "kv_b_proj", {mla.heads * stride, rank});
  for (int head = 0; head < mla.heads; ++head) {
    absorbed.into_queries.groups.push_back({transposed(slice_rows(fused, head * stride, mla.nope_dim))});
    absorbed.from_latent.groups.push_back({slice_rows(fused, head * stride + mla.nope_dim, mla.value_dim)});
  }
  return absorbed;
}

}  // namespace

Mla read_mla(Builder& b, bool has_rope) {
  const Config& config = b.config;
  Mla mla{.heads = config.integer("num_attention_heads", 1, kMaxSize),
          .q_lora_rank = config.count("q_lora_rank"),
          .kv_lora_rank = config.integer("kv_lora_rank", 1, kMaxSize),
          .nope_dim = config.integer("qk_nope_head_dim", 1, kMaxSize),
          .rope_dim = config.integer("qk_rope_head_dim", 2, kMaxSize),
          .value_dim = config.integer("v_head_dim", 1, kMaxSize),
          .interleaved_rope = has_rope && config.flag("rope_interleave", true)};
  mla.scale = static_cast<float>((has_rope ? yarn_gain(config) : 1) / std::sqrt(mla.nope_dim + mla.rope_dim));
  if (!has_rope) return mla;
  if (mla.rope_dim % 2 != 0) config.refuse("qk_rope_head_dim", "even");
  mla.rotary = b.rotary(mla.rope_dim);
  if (mla.rotary->cos_sin.width != mla.rope_dim)
    config.refuse("partial_rotary_factor", "1", "use another model");
  return mla;
}

Value mla_attention(Builder& b, Value x, const std::string& prefix, const Mla& mla,
                    const ChoosePositions& choose) {
  const auto rotated = [&](Value y) { return mla.rotary ? b.rope(y, *mla.rotary) : y; };
  const Bias bias = b.attention_bias();
  const LinearWeights kv_a =
      b.load_linear(prefix + "kv_a_proj_with_mqa", mla.kv_lora_rank + mla.rope_dim, x.width, bias);
  Value latent = b.apply(kv_a.select_outputs(0, mla.kv_lora_rank), x);
  Value rope_key = b.apply(rows_of_heads(kv_a, 1, mla.kv_lora_rank, mla.rope_dim, mla.interleaved_rope), x);
  Value query_latent = x;
  if (mla.q_lora_rank > 0)
    query_latent =
        inner_norm(b, b.linear(x, prefix + "q_a_proj", mla.q_lora_rank, bias), prefix + "q_a_layernorm");

  const LinearWeights q = b.load_linear(prefix + (mla.q_lora_rank > 0 ? "q_b_proj" : "q_proj"),
                                        mla.heads * (mla.nope_dim + mla.rope_dim), query_latent.width);
  Value queries = b.apply(rows_of_heads(q, mla.heads, 0, mla.nope_dim), query_latent);
  Value rope_queries =
      b.apply(rows_of_heads(q, mla.heads, mla.nope_dim, mla.rope_dim, mla.interleaved_rope), query_latent);
  Absorbed absorbed = load_absorbed(b, prefix, mla);
  queries = b.graph.add(std::move(absorbed.into_queries), {queries});
  rope_queries = rotated(rope_queries);
  queries = b.graph.add(op::Concat{mla.heads}, {queries, rope_queries});

  latent = inner_norm(b, latent, prefix + "kv_a_layernorm");
  rope_key = rotated(rope_key);
  const int cache = b.graph.add_cache({.heads = 1,
                                       .head_dim = mla.kv_lora_rank + mla.rope_dim,
                                       .value_dim = mla.kv_lora_rank,
                                       .values = KvCache::Values::kInKeys});
  b.graph.add(op::KvWrite{cache}, {b.graph.add(op::Concat{}, {latent, rope_key})});
  const op::Attention attention{cache, mla.scale};
  const Value attended = choose
                             ? b.graph.add(op::SparseAttention{attention}, {queries, choose(x, query_latent)})
                             : b.graph.add(attention, {queries});
  return b.linear(b.graph.add(std::move(absorbed.from_latent), {attended}), prefix + "o_proj", x.width, bias);
}

// The reference also scales the scores by positive constants, which changes no choice.
Value lightning_indexer(Builder& b, Value x, Value query_latent, const std::string& prefix, const Mla& mla,
                        bool interleaved_rope) {
  const Config& config = b.config;
  if (mla.q_lora_rank == 0) config.refuse("q_lora_rank", "set, since the indexer reads that latent");
  if (!mla.interleaved_rope) config.refuse("rope_interleave", "true", "use another model");
  if (config.flag("indexer_rope_interleave", interleaved_rope) != interleaved_rope)
    config.refuse("indexer_rope_interleave", interleaved_rope ? "true" : "false", "use another model");
  const int heads = config.integer("index_n_heads", 1, kMaxSize);
  const int dim = config.integer("index_head_dim", mla.rope_dim, kMaxSize);
  const RotaryEmbedding rotary{
      mla.rotary->cos_sin,
      {.head_dim = dim, .pair_distance = mla.rope_dim / 2, .interleaved = interleaved_rope}};
  const Value key = b.linear(x, prefix + "wk", dim);
  const Value weights = sensitive_linear(b, x, prefix + "weights_proj", heads);
  const Value queries = b.linear(query_latent, prefix + "wq_b", heads * dim);
  const int cache = b.graph.add_cache({.heads = 1, .head_dim = dim, .values = KvCache::Values::kNone});
  b.graph.add(op::KvWrite{cache}, {b.rope(b.layer_norm(key, prefix + "k_norm", kInnerEpsilon), rotary)});
  return b.graph.add(op::Indexer{cache, config.integer("index_topk", 1, 4 * kMaxSize)},
                     {b.rope(queries, rotary), weights});
}

Value sensitive_linear(Builder& b, Value x, const std::string& module, int outputs) {
  return b.graph.add(op::Linear{{b.weights.unpermuted_matrix(module, {outputs, x.width})}, true}, {x});
}

void build_mla_decoder(Builder& b, const Sublayer& attention) {
  build_decoder(b, attention, [&](Value x, const std::string& layer, int i) {
    return is_moe_layer(b.config, i) ? moe_block(b, x, layer + "mlp.", deepseek_moe(b))
                                     : dense_mlp(b)(x, layer, i);
  });
}

void translate_gguf_mla_config(Config& config, const Weights& weights) {
  translate_gguf_moe_config(config);
  config.set_flag("norm_topk_prob", config.flag("expert_weights_norm"));
  // DeepSeek-V2 and Mistral Large 3 have the same architecture's name. Early files of GLM-4.7-Flash name no
  // gating.
  constexpr int kSigmoid = 2;
  const bool has_bias =
      weights.has(layer_prefix(config.size("num_hidden_layers") - 1) + "mlp.gate.e_score_correction_bias");
  if (config.count("expert_count") > 0 &&
      config.size("expert_gating_func", has_bias ? kSigmoid : 1) != kSigmoid)
    config.refuse("expert_gating_func", "2, which is sigmoid", "use another model");
  if (config.has("attention.temperature_scale"))
    config.refuse("attention.temperature_scale", "absent", "use another model");

  const int rope_dim = config.size("rope.dimension_count");
  const bool is_absorbed = config.has("attention.key_length_mla");
  config.set_number("q_lora_rank", config.count("attention.q_lora_rank"));
  config.copy("kv_lora_rank", config, "attention.kv_lora_rank");
  config.set_number("qk_rope_head_dim", rope_dim);
  config.set_number(
      "qk_nope_head_dim",
      config.size(is_absorbed ? "attention.key_length_mla" : "attention.key_length") - rope_dim);
  config.copy("v_head_dim", config, is_absorbed ? "attention.value_length_mla" : "attention.value_length");
  config.copy("index_n_heads", config, "attention.indexer.head_count");
  config.copy("index_head_dim", config, "attention.indexer.key_length");
  config.copy("index_topk", config, "attention.indexer.top_k");
  if (const double multiplier = config.positive_or_zero("rope.scaling.yarn_log_multiplier");
      multiplier > 0 && config.has("rope_scaling")) {
    Config scaling = config.child("rope_scaling");
    for (const char* key : {"mscale", "mscale_all_dim"}) scaling.set_number(key, 10 * multiplier);
    config.set_child("rope_scaling", scaling);
  }
}

}  // namespace sluice::models
