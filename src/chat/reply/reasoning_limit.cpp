#include "chat/reply/reasoning_limit.h"

#include <algorithm>

namespace sluice::chat {
namespace {

// A quarter of `max_tokens`, at most 4096. A small limit reserves half, up to 256.
int room_for_answer(int max_tokens) {
  return std::min(std::max(max_tokens / 4, std::min(max_tokens / 2, 256)), 4096);
}

}  // namespace

void ReasoningLimit::count(text::Token reasoning_token) {
  ++tokens_;
  looping_ = close_runaway_ && (looping_ || loops_.loops_with(reasoning_token));
}

ReasoningCut ReasoningLimit::reason_to_close(int generated) {
  if (cut_ != ReasoningCut::kNone) return cut_;
  if (budget_ && tokens_ >= *budget_) {
    cut_ = ReasoningCut::kBudget;
  } else if (looping_) {
    cut_ = ReasoningCut::kLoop;
  } else if (close_runaway_ && max_tokens_ > 0 && generated >= max_tokens_ - room_for_answer(max_tokens_)) {
    cut_ = ReasoningCut::kRoom;
  }
  return cut_;
}

}  // namespace sluice::chat
