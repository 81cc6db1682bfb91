// Finds the tokens that wrote each piece of a reply, for an API that gives logprobs with each text block.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/outputs.h"

namespace sluice::api {

class ScoreAligner {
 public:
  // Indices of tokens, from `first` up to `end`.
  struct Range {
    size_t first = 0;
    size_t end = 0;
  };

  void add(std::span<const ScoredPosition> scores);
  // The tokens of the next piece of text that no earlier piece has taken. Markers before it are passed over.
  Range take(std::string_view text);
  // Passes over all but the last token. For a call, whose arguments are not as the model wrote them.
  void skip();

 private:
  std::string bytes_;
  std::vector<size_t> ends_;  // of each token in `bytes_`
  size_t position_ = 0;
  size_t next_token_ = 0;
};

}  // namespace sluice::api
