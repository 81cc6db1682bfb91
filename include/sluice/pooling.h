// A request for embeddings, class probabilities or scores.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/generate_request.h"

namespace sluice {

enum class PoolingTask { kEmbed, kClassify, kScore, kTokenEmbed, kTokenClassify };

struct PoolingInput {
  Input input;
  std::string field = "input";  // where in the request it was, for error messages
  int max_tokens = 0;           // of its own text, with kScore; 0 for no limit
};

struct PoolingRequest {
  PoolingTask task = PoolingTask::kEmbed;
  std::vector<PoolingInput> inputs;
  std::vector<PoolingInput> queries;  // with kScore: one for all the inputs, or one for each
  Truncation truncation;
  std::optional<bool> use_activation;
  std::optional<int> dimensions;
  std::string cache_salt;
  int priority = 0;
  std::string template_kwargs;  // a JSON object for a reranker's chat template, such as its `instruction`
  bool pads = false;            // to the context, or to the truncation, with pad tokens that the model reads
  // Late chunking, with kTokenEmbed: a row is then the mean over this many tokens. 0 for none.
  int late_chunk_size = 0;
};

// The part of an input that one row of late chunking stands for. Ends are exclusive.
struct LateChunk {
  std::pair<int, int> token_range;
  std::optional<std::pair<int, int>> char_range;  // unset if it has only special tokens
};

struct PoolingOutput {
  // For each input. A task on tokens has a row of `width` for each token.
  std::vector<std::vector<float>> values;
  int width = 0;
  int64_t prompt_tokens = 0;
  std::vector<std::vector<LateChunk>> late_chunks;  // for each input, with late chunking
};

}  // namespace sluice
