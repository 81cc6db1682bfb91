// OpenAI's embeddings, and vLLM's routes for pooling, classifying, scoring and reranking.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "api/field.h"
#include "api/writer.h"
#include "sluice/pooling.h"

namespace sluice::api {

struct PoolingCall {
  PoolingRequest pooling;
  std::function<std::string(const PoolingOutput&)> write;  // does not refer to the request's JSON
  bool is_binary = false;
  std::optional<int> max_input_tokens;                        // a longer input is refused
  std::function<std::string(const PoolingOutput&)> metadata;  // for the header of that name; may be null
};

// What a reader must know of the model.
struct PoolingContext {
  const Context& request;
  PoolingTask default_task;
  const std::vector<std::string>& labels;
  const std::map<std::string, std::string>* prompts = nullptr;  // to put before each kind of text
  bool allows_bytes = false;
};

PoolingCall read_embeddings(const Field& body, const PoolingContext& context);
PoolingCall read_pooling(const Field& body, const PoolingContext& context);
PoolingCall read_classify(const Field& body, const PoolingContext& context);
PoolingCall read_score(const Field& body, const PoolingContext& context);
PoolingCall read_rerank(const Field& body, const PoolingContext& context);
// Cohere's /v2/embed.
PoolingCall read_cohere_embed(const Field& body, const PoolingContext& context);

}  // namespace sluice::api
