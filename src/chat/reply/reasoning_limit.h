// Decides when the server force-closes reasoning: the thinking token budget, a loop, or the length limit.
#pragma once

#include <optional>

#include "chat/reply/repetition.h"
#include "sluice/event.h"

namespace sluice::chat {

class ReasoningLimit {
 public:
  // With `close_runaway`, also closes reasoning that loops or leaves too few of `max_tokens` to answer.
  ReasoningLimit(std::optional<int> budget, bool close_runaway, int max_tokens)
      : budget_(budget), close_runaway_(close_runaway), max_tokens_(max_tokens) {}

  void count(text::Token reasoning_token);
  int tokens() const { return tokens_; }

  // `generated` counts all the reply's tokens. Once a reason is returned, every later call returns it too.
  ReasoningCut reason_to_close(int generated);
  ReasoningCut cut() const { return cut_; }

 private:
  std::optional<int> budget_;
  bool close_runaway_;
  int max_tokens_;
  int tokens_ = 0;
  LoopDetector loops_;
  bool looping_ = false;
  ReasoningCut cut_ = ReasoningCut::kNone;
};

}  // namespace sluice::chat
