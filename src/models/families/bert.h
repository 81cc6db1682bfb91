// BERT, RoBERTa and XLM-RoBERTa: encoders, which pool and generate nothing.
#pragma once

#include "checkpoint/checkpoint.h"
#include "models/builder.h"
#include "models/pooling.h"

namespace sluice::models {

bool is_bert(const Config& config);

// What the names of the encoder's tensors begin with.
std::string bert_root(const checkpoint::Tensors& tensors);

// Up to the last hidden states. Fills in the rules on segments and pairs.
void build_bert(Builder& builder, PoolingRules& rules);

// From a hidden state to the logits of `labels` classes. The builder's weights have no root.
void build_bert_classifier(Builder& builder, Value x, int labels, bool by_token);

}  // namespace sluice::models
