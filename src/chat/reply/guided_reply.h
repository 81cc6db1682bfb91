// The Reply implementation. The parser's state drives both the emitted events and the grammar bitmask.
#pragma once

#include <memory>

#include "chat/processor.h"
#include "chat/reply/constraint.h"
#include "chat/reply/detokenizer.h"
#include "chat/reply/marker_tokens.h"
#include "chat/reply/reasoning_limit.h"

namespace sluice::chat {

// What all replies of a model share.
struct ReplyContext {
  const text::Tokenizer& tokenizer;
  const Dialect& dialect;
  const MarkerTokens& markers;
};

// Per-request settings of a reply. The defaults describe a plain completion.
struct ReplyPlan {
  std::unique_ptr<Parser> parser;
  std::string prefill;
  std::vector<std::string> end_markers;
  std::span<const Token> infill_ends;  // more stop tokens, after a fill-in-the-middle prompt
  ReplyGrammars grammars;
  bool constrains_answer = false;  // a grammar covers the whole answer, not only tool calls
  bool calls_end_turn = false;
  bool parallel_calls = true;
  bool bans_calls = false;
  bool has_strict_tools = false;
  bool may_open_reasoning = false;
  std::optional<int> reasoning_budget;
  bool close_runaway_reasoning = false;
  bool drops_first_space = false;
};

std::shared_ptr<Reply> make_reply(const ReplyContext& context, ReplyPlan plan, const ReplyOptions& options);

}  // namespace sluice::chat
