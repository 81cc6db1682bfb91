// The Reply: one state decides both what is emitted and what may come next.
#pragma once

#include <memory>

#include "chat/processor.h"
#include "chat/reply/constraint.h"
#include "chat/reply/marker_tokens.h"
#include "chat/reply/reasoning_limit.h"
#include "chat/reply/transcript.h"

namespace sluice::chat {

// What all replies of a model share.
struct Language {
  const text::Tokenizer& tokenizer;
  const Dialect& dialect;
  const MarkerTokens& markers;
};

// How one request differs from a plain completion, which has the defaults.
struct ReplyPlan {
  std::unique_ptr<Parser> parser;
  std::string prefill;
  std::vector<std::string> end_markers;
  ReplyGrammars grammars;
  bool holds_answer = false;  // a grammar applies from the answer's start, and not only once a call opens
  bool calls_end_turn = false;
  bool parallel_calls = true;
  bool bans_calls = false;
  bool has_strict_tools = false;
  bool may_open_reasoning = false;
  std::optional<int> reasoning_budget;
  bool close_runaway_reasoning = false;
  bool drops_first_space = false;
};

std::shared_ptr<Reply> make_reply(const Language& language, ReplyPlan plan, const ReplyOptions& options);

}  // namespace sluice::chat
