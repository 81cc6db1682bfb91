// Encoder-only models, for pooling.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/builder.h"
#include "models/pooling.h"

namespace sluice::models {

struct Encoder {
  std::vector<std::string_view> types;  // values of "model_type"
  std::string_view defaults;            // JSON: what transformers assumes for absent keys
  // Builds up to the last hidden states. Also sets the number of token types and of pair separators.
  void (*build)(Builder& builder, PoolingRules& rules) = nullptr;
  // From a hidden state to the logits of `labels` classes. The builder's weights have no prefix.
  void (*build_classifier)(Builder& builder, Value x, int labels, bool per_token) = nullptr;
  void (*standardize_config)(Config& config) = nullptr;  // as in Family

  // The config that `build` and `build_classifier` read.
  Config with_defaults(Config config) const;
};

Encoder bert_encoder();
Encoder modernbert_encoder();
Encoder mpnet_encoder();
Encoder nomic_bert_encoder();

std::optional<Encoder> find_encoder(const Config& config);

// The prefix of the encoder's tensor names.
std::string encoder_prefix(const checkpoint::Tensors& tensors);

// The embedding of each position's token type, which a request gives as one-hot inputs_embeds.
Value token_type_embeddings(Builder& b, int type_vocab_size, int width);

// A dense layer and tanh on the pooled state, then the module `output`. To classify tokens, the module
// "classifier" alone.
void build_tanh_classifier(Builder& b, Value x, const std::string& dense, const std::string& output,
                           int labels, bool per_token);

}  // namespace sluice::models
