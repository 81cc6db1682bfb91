#include "models/families/encoder.h"

#include <algorithm>

namespace sluice::models {

Config Encoder::with_defaults(Config config) const {
  if (standardize_config != nullptr) standardize_config(config);
  config.default_to(Config(defaults, "the family's defaults"));
  return config;
}

std::optional<Encoder> find_encoder(const Config& config) {
  for (const Encoder& encoder :
       {bert_encoder(), modernbert_encoder(), mpnet_encoder(), nomic_bert_encoder()}) {
    if (std::ranges::count(encoder.types, config.word("model_type")) > 0) return encoder;
  }
  return std::nullopt;
}

std::string encoder_prefix(const checkpoint::Tensors& tensors) {
  for (const char* root : {"bert.", "roberta.", "mpnet.", "nomic_bert.", "model."}) {
    for (const char* table : {"embeddings.word_embeddings.weight", "embeddings.tok_embeddings.weight"}) {
      if (tensors.contains(std::string(root) + table)) return root;
    }
  }
  return "";
}

Value token_type_embeddings(Builder& b, int type_vocab_size, int width) {
  const MatrixPtr table = transposed_matrix(
      b.weights.tensor("embeddings.token_type_embeddings.weight", {type_vocab_size, width}));
  return b.apply({{widened(table)}}, b.graph.add(op::InputEmbeds{0, type_vocab_size}));
}

void build_tanh_classifier(Builder& b, Value x, const std::string& dense, const std::string& output,
                           int labels, bool per_token) {
  if (!per_token) x = b.activate(Activation::kTanh, b.linear(x, dense, x.width, Bias::kRequired));
  b.linear(x, per_token ? "classifier" : output, labels, Bias::kRequired);
}

}  // namespace sluice::models
