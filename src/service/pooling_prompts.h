// From a pooling request's inputs to the tokens that the model reads.
#pragma once

#include <vector>

#include "models/pooling.h"
#include "service/service.h"
#include "sluice/pooling.h"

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
  // `first` is from `bare_tokens`, as one query often goes with many documents.
  PoolingPrompt pair(std::vector<Token> first, const PoolingInput& second, Truncation truncation) const;
  std::vector<Token> bare_tokens(const PoolingInput& input, Truncation truncation) const;

 private:
  size_t text_room(size_t tokens, size_t frame, Truncation truncation, const std::string& field) const;

  const Service& service_;
  const models::PoolingRules& rules_;
  text::Frame frame_;
};

}  // namespace sluice::service
