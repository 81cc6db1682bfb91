// Loads pooling models: embedding models, classifiers and rerankers.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "models/model.h"

namespace sluice::models {

// How a sequence's hidden states are pooled into one vector.
enum class Reduction { kFirst, kLast, kMean, kMax, kRootMean, kWeightedMean };

struct PoolingRules {
  enum class Output { kEmbedding, kClasses, kTokenClasses };
  enum class Finish { kNone, kUnitLength, kSigmoid, kSoftmax };

  Output output = Output::kEmbedding;
  std::vector<Reduction> reductions;  // their results are concatenated
  Finish finish = Finish::kNone;      // applied after the head
  std::vector<std::string> labels;
  bool lower_case = false;
  int vocab_size = 0;
  int usual_length = 0;  // the longest input that it was trained on
  // An encoder takes its token_type_ids as one-hot input embeddings of this width. 0 for a decoder.
  int segments = 0;
  int pair_separators = 0;  // the number of SEP tokens between the texts of a pair
};

struct PoolingModel {
  Model body;                 // ends at the hidden states
  std::optional<Graph> head;  // takes the pooled vector, or each hidden state to classify tokens
  PoolingRules rules;
};

struct PoolingOptions {
  LoadOptions load;
  bool drops_classifier = false;
  std::optional<Reduction> reduction;  // overrides the model's
  // The id of a token in the model's vocabulary, for classifier_from_token. Without it, the graph is only for
  // measuring.
  std::function<std::optional<int>(const std::string&)> find_token;
};

// Throws as models::load does.
PoolingModel load_pooling(const std::filesystem::path& path, const PoolingOptions& options);

}  // namespace sluice::models
