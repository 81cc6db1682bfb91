// What the penalties know of a sequence.
#pragma once

#include <span>
#include <unordered_map>

#include "graph/inputs.h"
#include "sluice/sampling_params.h"

namespace sluice {

class TokenHistory {
 public:
  TokenHistory(const SamplingParams& params, std::span<const Token> prompt)
      : is_penalized_(params.repetition_penalty.value_or(1) != 1 ||
                      params.presence_penalty.value_or(0) != 0 || params.frequency_penalty.value_or(0) != 0) {
    if (params.repetition_penalty.value_or(1) == 1) return;
    for (const Token token : prompt) counts_.try_emplace(token, 0);
  }

  void add(Token generated) {
    ++generated_;
    if (is_penalized_) ++counts_[generated];
  }

  int generated() const { return generated_; }
  // How often each token was generated; 0 for those that only the prompt has. Empty without penalties.
  const std::unordered_map<Token, int>& counts() const { return counts_; }

 private:
  bool is_penalized_;
  int generated_ = 0;
  std::unordered_map<Token, int> counts_;
};

}  // namespace sluice
