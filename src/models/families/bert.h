// BERT, RoBERTa and XLM-RoBERTa: encoder-only models, for pooling.
#pragma once

#include "checkpoint/checkpoint.h"
#include "models/builder.h"
#include "models/pooling.h"

namespace sluice::models {

bool is_bert(const Config& config);

// The prefix of the encoder's tensor names.
std::string bert_prefix(const checkpoint::Tensors& tensors);

// Builds up to the last hidden states. Also sets the number of token types and of pair separators.
void build_bert(Builder& builder, PoolingRules& rules);

// From a hidden state to the logits of `labels` classes. The builder's weights must have no prefix.
void build_bert_classifier(Builder& builder, Value x, int labels, bool per_token);

}  // namespace sluice::models
