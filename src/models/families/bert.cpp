// BERT, RoBERTa and XLM-RoBERTa.
#include <cmath>

#include "models/families/encoder.h"

namespace sluice::models {
namespace {

bool is_roberta(const Config& config) {
  const std::string type = config.word("model_type");
  return type == "roberta" || type == "xlm-roberta" || type == "camembert";
}

Value layer_norm(Builder& b, Value x, const std::string& prefix) {
  return b.layer_norm(x, prefix + "LayerNorm", b.config.positive("layer_norm_eps"));
}

Value embeddings(Builder& b, int type_vocab_size) {
  const Config& config = b.config;
  const int width = config.size("hidden_size");
  const int rows = config.integer("max_position_embeddings", 3, Config::kMaxSize);
  // RoBERTa's position ids start at pad_token_id + 1.
  const int first = !is_roberta(config)          ? 0
                    : config.has("pad_token_id") ? config.integer("pad_token_id", 0, rows - 2) + 1
                                                 : 2;
  b.max_context = rows - first;
  const MatrixPtr positions = b.weights.unpermuted_matrix("embeddings.position_embeddings", {rows, width});
  Value x = token_type_embeddings(b, type_vocab_size, width);
  x = b.add(b.embed("embeddings.word_embeddings", width), x);
  x = b.add(x, b.graph.add(op::Embed{slice_rows(positions, first, b.max_context), true}));
  return layer_norm(b, x, "embeddings.");
}

Value attention(Builder& b, Value x, const std::string& prefix) {
  const AttentionHeads heads = b.mha_heads("num_attention_heads", x.width);
  const Value queries = b.linear(x, prefix + "self.query", x.width, Bias::kRequired);
  const Value keys = b.linear(x, prefix + "self.key", x.width, Bias::kRequired);
  const Value values = b.linear(x, prefix + "self.value", x.width, Bias::kRequired);
  const Value attn_output =
      b.encoder_attention(queries, keys, values, heads, 1 / std::sqrt(static_cast<float>(heads.head_dim)));
  return b.linear(attn_output, prefix + "output.dense", x.width, Bias::kRequired);
}

void build(Builder& b, PoolingRules& rules) {
  const Config& config = b.config;
  if (config.word("position_embedding_type", "absolute") != "absolute")
    config.refuse("position_embedding_type", "absolute", "use another model");
  if (config.flag("is_decoder")) config.refuse("is_decoder", "false", "use another model");
  rules.segments = config.size("type_vocab_size");
  rules.pair_separators = is_roberta(config) ? 2 : 1;
  const Activation activation = b.activation("hidden_act");
  Value x = embeddings(b, rules.segments);
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = "encoder.layer." + std::to_string(i) + ".";
    x = layer_norm(b, b.add(attention(b, x, layer + "attention."), x), layer + "attention.output.");
    const Value intermediate =
        b.linear(x, layer + "intermediate.dense", config.size("intermediate_size"), Bias::kRequired);
    const Value mlp_output =
        b.linear(b.activate(activation, intermediate), layer + "output.dense", x.width, Bias::kRequired);
    x = layer_norm(b, b.add(mlp_output, x), layer + "output.");
  }
}

void build_classifier(Builder& b, Value x, int labels, bool per_token) {
  const bool roberta = is_roberta(b.config);
  build_tanh_classifier(b, x, roberta ? "classifier.dense" : "bert.pooler.dense",
                        roberta ? "classifier.out_proj" : "classifier", labels, per_token);
}

}  // namespace

Encoder bert_encoder() {
  return {.types = {"bert", "roberta", "xlm-roberta", "camembert"},
          .defaults = R"({"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2})",
          .build = build,
          .build_classifier = build_classifier};
}

}  // namespace sluice::models
