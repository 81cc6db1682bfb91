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
  const MatrixPtr token_types = transposed_matrix(
      b.weights.tensor("embeddings.token_type_embeddings.weight", {type_vocab_size, width}));
  Value x = b.apply({{widened(token_types)}}, b.graph.add(op::InputEmbeds{0, type_vocab_size}));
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

}  // namespace

bool is_bert(const Config& config) { return config.word("model_type") == "bert" || is_roberta(config); }

std::string bert_prefix(const checkpoint::Tensors& tensors) {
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

void build_bert_classifier(Builder& b, Value x, int labels, bool per_token) {
  const bool roberta = is_roberta(b.config);
  if (!per_token) {
    x = b.linear(x, roberta ? "classifier.dense" : "bert.pooler.dense", x.width, Bias::kRequired);
    x = b.activate(Activation::kTanh, x);
  }
  b.linear(x, roberta && !per_token ? "classifier.out_proj" : "classifier", labels, Bias::kRequired);
}

}  // namespace sluice::models
