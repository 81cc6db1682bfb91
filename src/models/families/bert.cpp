#include "models/families/bert.h"

#include <cmath>

namespace sluice::models {
namespace {

bool is_roberta(const Config& config) {
  const std::string type = config.word("model_type");
  return type == "roberta" || type == "xlm-roberta" || type == "camembert";
}

Value layer_norm(Builder& b, Value x, const std::string& prefix) {
  return b.layer_norm(x, prefix + "LayerNorm", b.config.positive("layer_norm_eps", 1e-12));
}

Value embeddings(Builder& b, int segments) {
  const Config& config = b.config;
  const int width = config.size("hidden_size");
  const int rows = config.integer("max_position_embeddings", 3, Config::kMaxSize);
  // RoBERTa counts its positions from after the padding token's number.
  const int first = !is_roberta(config)          ? 0
                    : config.has("pad_token_id") ? config.integer("pad_token_id", 0, rows - 2) + 1
                                                 : 2;
  b.max_context = rows - first;
  const MatrixPtr positions = b.weights.ordered_matrix("embeddings.position_embeddings", {rows, width});
  const MatrixPtr kinds =
      transposed_matrix(b.weights.tensor("embeddings.token_type_embeddings.weight", {segments, width}));
  Value x = b.apply({{widened(kinds)}}, b.graph.add(op::InputEmbeds{0, segments}));
  x = b.add(b.embed("embeddings.word_embeddings", width), x);
  x = b.add(x, b.graph.add(op::Embed{slice_rows(positions, first, b.max_context), true}));
  return layer_norm(b, x, "embeddings.");
}

Value attention(Builder& b, Value x, const std::string& prefix) {
  const Heads heads = b.even_heads("num_attention_heads", x.width);
  const Value queries = b.linear(x, prefix + "self.query", x.width, Bias::kRequired);
  const Value keys = b.linear(x, prefix + "self.key", x.width, Bias::kRequired);
  const Value values = b.linear(x, prefix + "self.value", x.width, Bias::kRequired);
  const Value mixed =
      b.attend_whole(queries, keys, values, heads, 1 / std::sqrt(static_cast<float>(heads.dim)));
  return b.linear(mixed, prefix + "output.dense", x.width, Bias::kRequired);
}

}  // namespace

bool is_bert(const Config& config) { return config.word("model_type") == "bert" || is_roberta(config); }

std::string bert_root(const checkpoint::Tensors& tensors) {
  for (const char* root : {"bert.", "roberta."}) {
    if (tensors.contains(std::string(root) + "embeddings.word_embeddings.weight")) return root;
  }
  return "";
}

void build_bert(Builder& b, PoolingRules& rules) {
  const Config& config = b.config;
  if (config.word("position_embedding_type", "absolute") != "absolute")
    config.refuse("position_embedding_type", "absolute", "use another model");
  if (config.flag("is_decoder")) config.refuse("is_decoder", "false", "use another model");
  rules.segments = config.size("type_vocab_size", 2);
  rules.pair_separators = is_roberta(config) ? 2 : 1;
  const Activation activation = config.has("hidden_act") ? b.activation("hidden_act") : Activation::kGeluErf;
  Value x = embeddings(b, rules.segments);
  for (int i = 0; i < b.layer_count(); ++i) {
    const std::string layer = "encoder.layer." + std::to_string(i) + ".";
    x = layer_norm(b, b.add(attention(b, x, layer + "attention."), x), layer + "attention.output.");
    const Value wide =
        b.linear(x, layer + "intermediate.dense", config.size("intermediate_size"), Bias::kRequired);
    const Value narrow =
        b.linear(b.activate(activation, wide), layer + "output.dense", x.width, Bias::kRequired);
    x = layer_norm(b, b.add(narrow, x), layer + "output.");
  }
}

void build_bert_classifier(Builder& b, Value x, int labels, bool by_token) {
  const bool roberta = is_roberta(b.config);
  if (!by_token) {
    x = b.linear(x, roberta ? "classifier.dense" : "bert.pooler.dense", x.width, Bias::kRequired);
    x = b.activate(Activation::kTanh, x);
  }
  b.linear(x, roberta && !by_token ? "classifier.out_proj" : "classifier", labels, Bias::kRequired);
}

}  // namespace sluice::models
