// Reshapes a conversation for a template that refuses it or would lose part of it. Text stays where it was,
// and a tool result never becomes a user's turn.
#pragma once

#include <vector>

#include "sluice/conversation.h"

namespace sluice::chat {

using Messages = std::vector<Message>;

// What a template renders in place.
struct TemplateCapabilities {
  bool first_system = true;
  bool later_system = true;
  bool stray_results = true;  // of calls that are not just before them
};

// Folds what `habits` rules out into a neighbour. Developer messages become system messages.
Messages fold_unsupported(Messages messages, const TemplateCapabilities& habits);

// The three below are for a template that raises an error, and are tried in this order, each on top of the
// last. A user turn comes first, and no two turns in a row have one role.
Messages alternate_turns(Messages messages);
// Each call is a message, followed by its result.
Messages one_call_a_message(Messages messages);
// Calls and results are written into the assistant's text.
Messages calls_as_text(Messages messages);

}  // namespace sluice::chat
