// From a row of logits to a token and its log-probabilities.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "executor/distribution.h"
#include "executor/step_output.h"

namespace sluice {

inline constexpr std::string_view kNonFiniteLogits =
    "the model's logits are not finite; its weights may be damaged";

// Holds scratch space only. Every method throws std::runtime_error if the logits are not finite.
class Sampler {
 public:
  // Does what `row` asks, and may change `logits`.
  Sample sample(std::span<float> logits, const SampleRow& row);

  // Chooses the token at `position`, and changes `logits`. An empty `mask` allows every token.
  Sample sample(std::span<float> logits, const SamplingParams& params, const TokenHistory& history,
                std::span<const uint32_t> mask, int position);

  // Applies temperature, min_p, top_k and top_p, in that order, and nothing else.
  Token draw(std::span<const float> logits, const SamplingParams& params, int position);

  // The alternatives are those in `listed`, or if that is empty the likeliest.
  PositionLogprobs logprobs(std::span<const float> logits, Token token, int alternatives,
                            std::span<const Token> listed = {}, bool as_logits = false);

 private:
  void load(std::span<const float> logits);
  Sample score(std::span<const float> logits, const SampleRow& row);
  float floor_of(std::span<const float> logits, const SamplingParams& params);
  void process(std::span<float> logits, const SamplingParams& params, Token drawn);
  Token draw_from_all(float temperature, uint64_t seed, int position);

  Distribution distribution_;
  std::vector<float> raw_;
};

}  // namespace sluice
