// MPNet: BERT with no token types, and with T5's relative position bias in every layer.
#include <algorithm>
#include <bit>
#include <cmath>

#include "models/families/encoder.h"

namespace sluice::models {
namespace {

constexpr int kBuckets = 32;  // transformers uses this many whatever the config says
constexpr int kMaxDistance = 128;
constexpr int kFirstPosition = 2;

// Half of the buckets are for keys after the query. In each half, eight distances have a bucket each, and
// then there are two for each doubling.
int bucket(int offset) {
  const auto distance = static_cast<unsigned>(std::abs(offset));
  const int own = static_cast<int>(distance < 8 ? distance : 7 + std::bit_width(distance * distance / 64));
  return (offset > 0 ? kBuckets / 2 : 0) + std::min(own, kBuckets / 2 - 1);
}

std::vector<float> position_bias(const Builder& b, int heads) {
  const int rows = b.config.integer("relative_attention_num_buckets", kBuckets, Config::kMaxSize);
  const std::vector<float> table = b.weights.floats("encoder.relative_attention_bias.weight", {rows, heads});
  std::vector<float> bias;
  for (int head = 0; head < heads; ++head) {
    for (int offset = -kMaxDistance; offset <= kMaxDistance; ++offset)
      bias.push_back(table[bucket(offset) * heads + head]);
  }
  return bias;
}

void build(Builder& b, PoolingRules& rules) {
  const Config& config = b.config;
  rules.segments = 1;
  rules.pair_separators = 2;
  const int width = config.size("hidden_size");
  const AttentionHeads heads = b.mha_heads("num_attention_heads", width);
  const std::vector<float> bias = position_bias(b, heads.num_heads);
  const auto norm = [&](Value y, const std::string& prefix) {
    return b.layer_norm(y, prefix + "LayerNorm", config.positive("layer_norm_eps"));
  };
  const auto linear = [&](Value y, const std::string& module, int outputs) {
    return b.linear(y, module, outputs, Bias::kRequired);
  };
  const int rows = config.integer("max_position_embeddings", kFirstPosition + 1, Config::kMaxSize);
  b.max_context = rows - kFirstPosition;
  const MatrixPtr positions = b.weights.unpermuted_matrix("embeddings.position_embeddings", {rows, width});
  Value x = b.embed("embeddings.word_embeddings", width);
  x = b.add(x, b.graph.add(op::Embed{slice_rows(positions, kFirstPosition, b.max_context), true}));
  x = norm(x, "embeddings.");
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = "encoder.layer." + std::to_string(i) + ".";
    const std::string attn = layer + "attention.attn.";
    const Qkv qkv{linear(x, attn + "q", width), linear(x, attn + "k", width), linear(x, attn + "v", width)};
    const Value attn_output = b.encoder_attention(qkv.queries, qkv.keys, qkv.values, heads,
                                                  1 / std::sqrt(static_cast<float>(heads.head_dim)), 0, bias);
    x = norm(b.add(linear(attn_output, attn + "o", width), x), layer + "attention.");
    Value intermediate = linear(x, layer + "intermediate.dense", config.size("intermediate_size"));
    intermediate = b.activate(b.activation("hidden_act"), intermediate);
    x = norm(b.add(linear(intermediate, layer + "output.dense", width), x), layer + "output.");
  }
}

void build_classifier(Builder& b, Value x, int labels, bool per_token) {
  build_tanh_classifier(b, x, "classifier.dense", "classifier.out_proj", labels, per_token);
}

}  // namespace

Encoder mpnet_encoder() {
  return {.types = {"mpnet"},
          .defaults = R"({"hidden_act": "gelu", "layer_norm_eps": 1e-12,
                          "relative_attention_num_buckets": 32, "max_position_embeddings": 512})",
          .build = build,
          .build_classifier = build_classifier};
}

}  // namespace sluice::models
