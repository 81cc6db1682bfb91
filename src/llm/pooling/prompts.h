// From a pooling request's inputs to the tokens that the model reads.
#pragma once

#include <vector>

#include "llm/input_processor.h"
#include "models/pooling.h"
#include "sluice/pooling.h"

namespace sluice::llm {

struct PoolingPrompt {
  std::vector<Token> tokens;
  size_t second_segment = SIZE_MAX;  // where a pair's second text begins
};

// Its methods throw RequestError. Truncation takes text away, and leaves the special tokens around it.
class PoolingPrompts {
 public:
  // Both must outlive it.
  PoolingPrompts(const InputProcessor& inputs, const models::PoolingRules& rules);

  PoolingPrompt single(const PoolingInput& input, Truncation truncation) const;
  // An input of up to `max_tokens`, cut as vLLM cuts it: after the special tokens are put around it.
  std::vector<PoolingPrompt> chunks(const PoolingInput& input, Truncation truncation,
                                    size_t max_tokens) const;
  // Where each run of `size` tokens of a whole text lies. `single` must have taken the input.
  std::vector<LateChunk> late_chunks(const PoolingInput& input, int size) const;
  // `first` is from `text_tokens`, as one query often goes with many documents.
  PoolingPrompt pair(std::vector<Token> first, const PoolingInput& second, Truncation truncation) const;
  // Whether the chat template is a reranker's, which takes messages with the roles `query` and `document`.
  bool has_score_template() const;
  PoolingPrompt templated_pair(const PoolingInput& query, const PoolingInput& document,
                               const PoolingRequest& request) const;
  std::vector<Token> text_tokens(const PoolingInput& input, Truncation truncation) const;
  size_t context() const { return inputs_.max_model_len(); }

 private:
  std::vector<Token> text_tokens(const PoolingInput& input, Truncation truncation, size_t context) const;
  std::vector<Token> framed_tokens(const PoolingInput& input, Truncation truncation, size_t context) const;

  const InputProcessor& inputs_;
  const models::PoolingRules& rules_;
  text::PostProcessorTokens frame_;
};

}  // namespace sluice::llm
