// From a row of logits to a token and its log-probabilities.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "engine/sampling/distribution.h"

namespace sluice::engine {

// What the penalties know of a sequence.
class TokenHistory {
 public:
  TokenHistory(const SamplingParams& params, std::span<const Token> prompt);

  void add(Token generated);
  int generated() const { return generated_; }
  void penalize(const SamplingParams& params, std::span<float> logits) const;

 private:
  bool is_penalized_;
  int generated_ = 0;
  std::unordered_map<Token, int> counts_;  // of generated tokens; 0 for those that only the prompt has
};

struct Sample {
  Token token = 0;
  std::optional<PositionLogprobs> logprobs;
};

// Holds scratch space only. Every method throws std::runtime_error if the logits are not finite.
class Sampler {
 public:
  // Chooses the token at `position`, and changes `logits`. An empty `mask` allows every token.
  Sample sample(std::span<float> logits, const SamplingParams& params, const TokenHistory& history,
                std::span<const uint32_t> mask, int position);

  // Applies temperature, min_p, top_k and top_p, in that order, and nothing else.
  Token draw(std::span<const float> logits, const SamplingParams& params, int position);

  PositionLogprobs logprobs(std::span<const float> logits, Token token, int alternatives);

 private:
  void load(std::span<const float> logits);
  Token draw_from_all(const SamplingParams& params, int position);

  Distribution distribution_;
  std::vector<float> raw_;
};

}  // namespace sluice::engine
