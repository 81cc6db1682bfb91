// Tool use with a chat template that has no place for it. What the template would drop is written into the
// text of the messages instead.
#pragma once

#include "chat/dialects/dialect.h"
#include "chat/schema.h"

namespace sluice::chat {

struct ToolFallback {
  bool lists_tools = false;    // in the system message
  bool writes_calls = false;   // in the assistant's text, in the dialect's format
  bool shows_results = false;  // as a user turn
  // The model was trained without that text, so it is only reported.
  bool omits_text_beside_calls = false;
};

// `messages` and `tools` are the template's variables, already escaped, with each content as a string.
json::array with_tool_fallback(json::array messages, const json::value& tools, const ToolFallback& fallback,
                               const Dialect& dialect, bool has_system_role);

}  // namespace sluice::chat
