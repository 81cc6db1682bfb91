// A classifier made of rows of a language model's lm_head, as in Qwen3-Reranker: vLLM's
// classifier_from_token.
#pragma once

#include "models/config.h"
#include "models/pooling.h"
#include "models/weights.h"

namespace sluice::models {

// Sets the model's head and labels. `weights` are the text model's.
void add_token_classifier(const Config& config, const Weights& weights, const PoolingOptions& options,
                          PoolingModel& model);

}  // namespace sluice::models
