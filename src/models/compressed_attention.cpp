#include "models/compressed_attention.h"

#include <cmath>
#include <utility>

#include "models/layer_settings.h"
#include "models/mla.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// Far above any model's, and low enough that no product of two overflows.
constexpr int kMaxSize = 1 << 14;

// Published configs have one scaling, which is for the layers with a compressor and has no gain.
op::RopeCosSin read_angles(const Builder& b, int head_dim, bool is_compressed) {
  const Config& config = b.config;
  Config parameters = config.child("rope_parameters");
  if (parameters.has("main")) {
    parameters = parameters.child(is_compressed ? "compress" : "main");
  } else {
    if (config.has("rope_scaling")) parameters = config.child("rope_scaling");
    if (!is_compressed) parameters = Config("{}", config.source());
    parameters.set_number("rope_theta",
                          config.positive(is_compressed ? "compress_rope_theta" : "rope_theta"));
    parameters.set_number("attention_factor", parameters.positive("attention_factor", 1));
    parameters.set_number("partial_rotary_factor",
                          config.positive("partial_rotary_factor",
                                          config.positive("qk_rope_head_dim", head_dim / 8.0) / head_dim));
  }
  Config own("{}", config.source());
  own.set_child("rope_parameters", parameters);
  own.copy("max_position_embeddings", config, "max_position_embeddings");
  return read_rope(own, head_dim, b.max_model_len).cos_sin;
}

}  // namespace

CompressedAttention::CompressedAttention(Builder& b)
    : b_(b),
      config_(b.config),
      heads_(config_.integer("num_attention_heads", 1, kMaxSize)),
      head_dim_(config_.integer("head_dim", 2, kMaxSize)) {
  if (config_.size("num_key_value_heads", 1) != 1) config_.refuse("num_key_value_heads", "1");
}

CompressedAttention::Kind CompressedAttention::kind_of(int layer) const {
  if (config_.has("layer_types")) {
    const std::vector<std::string> types = config_.words("layer_types");
    const std::string type = layer < std::ssize(types) ? types[layer] : "";
    if (type == "sliding_attention") return Kind::kSliding;
    if (type == "compressed_sparse_attention") return Kind::kSparse;
    if (type == "heavily_compressed_attention") return Kind::kHeavy;
    config_.refuse(
        "layer_types",
        "sliding_attention, compressed_sparse_attention or heavily_compressed_attention for each layer");
  }
  const double ratio =
      layer_number(config_, "compress_ratios", layer, layer >= 2 && layer % 2 == 1 ? 4 : 128);
  if (ratio != 0 && ratio != 4 && ratio != 128)
    config_.refuse("compress_ratios", "0, 4 or 128 for each layer");
  return ratio == 0 ? Kind::kSliding : ratio == 4 ? Kind::kSparse : Kind::kHeavy;
}

// RoPE is on the last columns of a head.
Value CompressedAttention::rotate(Value x, int head_dim, const Angles& angles) {
  if (!angles_.contains(angles)) {
    op::RopeCosSin cos_sin = read_angles(b_, head_dim_, angles.is_compressed);
    cos_sin.position_offset = angles.position_offset;
    for (float& frequency : cos_sin.frequencies) frequency *= angles.is_inverse ? -1 : 1;
    angles_[angles] = b_.graph.add(std::move(cos_sin));
  }
  const Value cos_sin = angles_[angles];
  if (cos_sin.width > head_dim)
    config_.refuse("index_head_dim", "at least the " + std::to_string(cos_sin.width) + " rotated columns");
  return b_.graph.add(op::Rope{.head_dim = head_dim, .first = head_dim - cos_sin.width, .interleaved = true},
                      {x, cos_sin});
}

int CompressedAttention::compress(Value x, const std::string& prefix, int dim, Kind kind,
                                  KvCache::Values values) {
  const bool overlap = kind == Kind::kSparse;
  const char* older_key = overlap ? "compress_rate_csa" : "compress_rate_hca";
  const char* key = overlap ? "compressed_sparse_attention" : "heavily_compressed_attention";
  const Config rates = config_.child("compress_rates");
  const int ratio = config_.has(older_key) ? config_.integer(older_key, 1, kMaxSize)
                    : rates.has(key)       ? rates.integer(key, 1, kMaxSize)
                    : overlap              ? 4
                                           : 128;
  const int width = overlap ? 2 * dim : dim;
  const Value kv = b_.linear(x, prefix + "kv_proj", width);
  const Value scores = b_.linear(x, prefix + "gate_proj", width);
  const MatrixPtr stored_bias = b_.weights.unpermuted_matrix(prefix + "position_bias", {ratio, width});
  op::Compress pool{ratio, dim, overlap, std::vector<float>(size_t{1} * ratio * width)};
  EncodedRow row;  // a GGUF file may have quantized it
  row.resize(stored_bias->encoding(), width);
  for (int i = 0; i < ratio; ++i) {
    stored_bias->read_row(i, row);
    decode_row(stored_bias->encoding(), row,
               std::span(pool.position_bias).subspan(size_t{1} * i * width, width));
  }
  const Value entry = b_.rms_norm(b_.graph.add(std::move(pool), {kv, scores}), prefix + "kv_norm");
  const int cache =
      b_.graph.add_cache({.heads = 1, .head_dim = dim, .values = values, .compress_ratio = ratio});
  // An entry has the position of its group's first token.
  b_.graph.add(op::KvWrite{cache}, {rotate(entry, dim, {true, 1 - ratio})});
  return cache;
}

Value CompressedAttention::choose_entries(Value x, Value query_latent, const std::string& prefix) {
  const int heads = config_.integer("index_n_heads", 1, kMaxSize);
  const int dim = config_.integer("index_head_dim", 2, kMaxSize);
  const int cache = compress(x, prefix, dim, Kind::kSparse, KvCache::Values::kNone);
  const Value weights = sensitive_linear(b_, x, prefix + "weights_proj", heads);
  const Value queries = rotate(b_.linear(query_latent, prefix + "q_b_proj", heads * dim), dim, {true});
  return b_.graph.add(op::Indexer{cache, config_.integer("index_topk", 1, 4 * kMaxSize)}, {queries, weights});
}

Value CompressedAttention::project_output(Value x, const std::string& prefix, int hidden_size) {
  const int groups = config_.integer("o_groups", 1, kMaxSize);
  const int rank = config_.integer("o_lora_rank", 1, kMaxSize);
  if (x.width % groups != 0)
    config_.refuse("o_groups", "a divisor of the heads' width, " + std::to_string(x.width));
  const MatrixPtr stack =
      b_.weights.unpermuted_matrix(prefix + "o_a_proj", {groups * rank, x.width / groups});
  op::GroupedLinear down;
  for (int group = 0; group < groups; ++group) down.groups.push_back({slice_rows(stack, group * rank, rank)});
  return b_.linear(b_.graph.add(std::move(down), {x}), prefix + "o_b_proj", hidden_size);
}

Value CompressedAttention::operator()(Value x, const std::string& prefix, int layer) {
  const Kind kind = kind_of(layer);
  const bool is_compressed = kind != Kind::kSliding;
  Value kv = b_.linear(x, prefix + "kv_proj", head_dim_);
  const Value query_latent =
      b_.rms_norm(b_.linear(x, prefix + "q_a_proj", config_.size("q_lora_rank")), prefix + "q_a_layernorm");
  kv = rotate(b_.rms_norm(kv, prefix + "kv_a_layernorm"), head_dim_, {is_compressed});
  const int window = b_.graph.add_cache({.heads = 1,
                                         .head_dim = head_dim_,
                                         .window = config_.size("sliding_window"),
                                         .values = KvCache::Values::kInKeys});
  b_.graph.add(op::KvWrite{window}, {kv});
  Value queries = b_.linear(query_latent, prefix + "q_b_proj", heads_ * head_dim_);
  queries = rotate(b_.graph.add(b_.rms(head_dim_), {queries}), head_dim_, {is_compressed});

  op::Attention attention{window, 1 / std::sqrt(static_cast<float>(head_dim_)),
                          b_.weights.floats(prefix + "sinks", {heads_})};
  std::vector<Value> inputs = {queries};
  if (is_compressed)
    attention.cache = compress(x, prefix + "compressor.", head_dim_, kind, KvCache::Values::kInKeys);
  if (kind == Kind::kSparse) inputs.push_back(choose_entries(x, query_latent, prefix + "indexer."));
  const Value attended =
      b_.graph.add(is_compressed ? Op(op::SparseAttention{attention, 1, window}) : Op(attention), inputs);
  // The values are the keys, so they carry RoPE too. Turning back makes their positions relative.
  return project_output(rotate(attended, head_dim_, {is_compressed, 0, true}), prefix, x.width);
}

}  // namespace sluice::models
