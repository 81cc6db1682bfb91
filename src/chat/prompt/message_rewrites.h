// Rewrites a conversation for a chat template that would reject it or drop part of it. Text keeps its order,
// and a tool result never becomes a user turn here.
#pragma once

#include <vector>

#include "sluice/conversation.h"

namespace sluice::chat {

using Messages = std::vector<Message>;

// Which messages a template renders in their original position.
struct TemplateCapabilities {
  bool first_system = true;
  bool later_system = true;
  bool system_after_reply = true;   // the first system message, when the last message is not the user's
  bool orphan_tool_results = true;  // tool results that do not directly follow their call
  bool parallel_calls = true;       // the calls of a message after its first
};

// Merges each unsupported message into a neighbour. Developer messages become system messages.
Messages merge_unsupported_messages(Messages messages, const TemplateCapabilities& capabilities);

// For a template that pairs results with calls by their order. A result of an unknown call comes last.
Messages results_in_call_order(Messages messages);

// Fallbacks for a template that raises an error. They are applied cumulatively, in this order.
//
// Makes roles alternate, starting with a user turn.
Messages alternate_turns(Messages messages);
// Gives each tool call its own message, followed by its result.
Messages one_call_per_message(Messages messages);
// Calls and results are written into the assistant's text.
Messages calls_as_text(Messages messages);

}  // namespace sluice::chat
