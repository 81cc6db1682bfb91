// From a pooling request's inputs to the tokens that the model reads.
#pragma once

#include <vector>

#include "conversation/pooling.h"
#include "models/pooling.h"
#include "service/service.h"

namespace sluice::service {

struct PoolingPrompt {
  std::vector<Token> tokens;
  size_t second_segment = SIZE_MAX;  // where a pair's second text begins
};

// Its methods throw RequestError. Truncation takes text away, and leaves the tokens that frame it.
class PoolingPrompts {
 public:
  // Both must outlive it.
  PoolingPrompts(const Service& service, const models::PoolingRules& rules);

  PoolingPrompt single(const PoolingInput& input, Truncation truncation) const;
  PoolingPrompt pair(const PoolingInput& first, const PoolingInput& second, Truncation truncation) const;

 private:
  std::vector<Token> bare_tokens(const PoolingInput& input, Truncation truncation) const;
  size_t text_room(size_t tokens, size_t frame, Truncation truncation, const std::string& field) const;

  const Service& service_;
  const models::PoolingRules& rules_;
  std::vector<Token> opening_;  // what the tokenizer puts around a text
  std::vector<Token> closing_;
};

}  // namespace sluice::service
