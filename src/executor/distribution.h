// One row of logits, summarised in blocks so that no question about it needs a sort of the vocabulary.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "graph/inputs.h"

namespace sluice {

class Distribution {
 public:
  static constexpr int kBlock = 64;

  // The logits are viewed, not copied. Minus infinity rules a token out.
  void load(std::span<const float> logits);

  // Whether some token is possible, and no logit is NaN or plus infinity.
  bool is_valid() const;
  float max() const { return max_; }
  Token argmax() const;  // the lowest id among equals
  int count_above(float logit) const;
  // Up to `count` possible tokens with the largest logits, in no order but that the least comes last.
  std::span<Token> top_k(int count);

  // Gives each token the weight exp((logit - max) / temperature), or none below `floor`. Returns their sum.
  double exponentiate(float temperature, float floor);
  // Masks the tokens that are no likelier than this one. Returns the sum of the rest.
  double keep_likelier_than(Token token);
  // The token at which the running sum of weights passes `mass`.
  Token inverse_cdf(double mass) const;

  // Rejection sampling, which spares a full softmax: each token is proposed with its block's largest weight,
  // and accepted in proportion to its own. About one attempt in kBlock succeeds, at worst.
  void prepare_proposals(float temperature);
  // `where` and `which` are uniform in [0, 1).
  std::optional<Token> propose(float temperature, double where, double which) const;

 private:
  int blocks() const { return static_cast<int>(maxima_.size()); }
  const float* block(int index) const;

  std::span<const float> logits_;
  std::array<float, kBlock> tail_{};  // the last block, padded
  std::vector<float> maxima_;
  float max_ = 0;
  bool has_nan_ = false;
  std::vector<float> weights_;  // stale in blocks whose sum is 0
  std::vector<float> sums_;
  std::vector<double> running_maxima_;  // sums of the blocks' best weights
  std::vector<float> ranked_maxima_;
  std::vector<Token> candidates_;
};

}  // namespace sluice
