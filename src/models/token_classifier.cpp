#include "models/token_classifier.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace sluice::models {
namespace {

constexpr std::string_view kKey = "classifier_from_token";

// Whether the one score is the second token's logit less the first's. Otherwise each logit is a score.
bool is_two_way(const Config& config) {
  const std::string method = config.word("method", "from_2_way_softmax");
  if (config.flag("is_original_qwen3_reranker") || method == "from_2_way_softmax") return true;
  if (method != "no_post_processing") config.refuse("method", "from_2_way_softmax or no_post_processing");
  return false;
}

std::vector<float> row_of(const Matrix& matrix, int row) {
  EncodedRow encoded;
  encoded.resize(matrix.encoding(), matrix.columns());
  matrix.read_row(row, encoded);
  std::vector<float> weights(matrix.columns());
  decode_row(matrix.encoding(), encoded, weights);
  return weights;
}

}  // namespace

void add_token_classifier(const Config& config, const Weights& weights, const PoolingOptions& options,
                          PoolingModel& model) {
  const std::vector<std::string> tokens = config.texts(kKey);
  const bool two_way = is_two_way(config);
  if (tokens.empty() || (two_way && tokens.size() != 2))
    config.refuse(kKey,
                  R"(two tokens, such as ["no", "yes"], or any number with the method no_post_processing)");
  const int width = model.body.graph.nodes().back().width;
  const MatrixPtr head = weights.unpermuted_matrix(
      weights.has("lm_head") || !config.flag("tie_word_embeddings", true) ? "lm_head" : "embed_tokens",
      {model.rules.vocab_size, width});
  std::vector<float> rows;
  for (const std::string& token : tokens) {
    const std::optional<int> id = options.find_token ? options.find_token(token) : 0;
    if (!id || *id >= head->rows()) config.refuse(kKey, "a list of tokens in the model's vocabulary");
    const std::vector<float> row = row_of(*head, *id);
    rows.insert(rows.end(), row.begin(), row.end());
  }
  if (two_way) {
    std::transform(rows.begin() + width, rows.end(), rows.begin(), rows.begin(), std::minus());
    rows.resize(width);
  }
  const int labels = two_way ? 1 : static_cast<int>(tokens.size());
  Graph& graph = model.head.emplace();
  graph.add(op::Linear{{float_matrix(labels, width, std::move(rows))}},
            {graph.add(op::InputEmbeds{0, width})});
  model.rules.output = PoolingRules::Output::kClasses;
  const Config names = config.child("id2label");
  for (int label = 0; label < labels; ++label) {
    const std::string key = std::to_string(label);
    model.rules.labels.push_back(std::ssize(names.keys()) == labels && names.has(key) ? names.text(key)
                                                                                      : "LABEL_" + key);
  }
}

}  // namespace sluice::models
