// A model that gives vectors or classes, and how its hidden states become those.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "models/model.h"

namespace sluice::models {

// How a sequence's hidden states become one.
enum class Reduction { kFirst, kLast, kMean, kMax, kRootMean, kWeightedMean };

struct PoolingRules {
  enum class Output { kEmbedding, kClasses, kTokenClasses };
  enum class Finish { kNone, kUnitLength, kSigmoid, kSoftmax };

  Output output = Output::kEmbedding;
  std::vector<Reduction> reductions;  // their results are put side by side
  Finish finish = Finish::kNone;      // comes after the head
  std::vector<std::string> labels;
  bool lower_case = false;
  int vocab_size = 0;
  int usual_length = 0;  // the most tokens that it was trained on
  // An encoder is given a whole span, with a 1 in the column of each token's segment. 0 for a decoder.
  int segments = 0;
  int pair_separators = 0;  // how often the closing token stands between the texts of a pair
};

struct PoolingModel {
  Model body;                 // ends at the hidden states
  std::optional<Graph> head;  // is given a reduced row, or for kTokenClasses each hidden state
  PoolingRules rules;
};

struct PoolingOptions {
  LoadOptions load;
  bool drops_classifier = false;
  std::optional<Reduction> reduction;  // in place of the model's
};

// Throws as models::load does.
PoolingModel load_pooling(const std::filesystem::path& path, const PoolingOptions& options);

}  // namespace sluice::models
