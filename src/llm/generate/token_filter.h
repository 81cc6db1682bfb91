// `allowed_token_ids` and `bad_words`, as part of a sequence's bitmask. No sampler has to know of them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "chat/reply.h"
#include "sluice/sampling_params.h"

namespace sluice::llm {

// Immutable, and shared by a request's choices.
class TokenFilter {
 public:
  // `allowed_token_ids` must be below `vocab_size`. Throws RequestError for a word that has no tokens.
  TokenFilter(const SamplingParams& sampling, const text::Tokenizer& tokenizer, int vocab_size);

  // Clears the bits of the tokens that may not follow `generated`.
  void apply(std::span<const text::Token> generated, std::span<uint32_t> mask) const;

 private:
  std::vector<uint32_t> allowed_;
  std::vector<std::vector<text::Token>> bad_words_;
};

std::shared_ptr<chat::Reply> with_filter(std::shared_ptr<chat::Reply> reply,
                                         std::shared_ptr<const TokenFilter> filter);

}  // namespace sluice::llm
