// A conversation as the variables that chat templates expect.
#pragma once

#include <span>

#include "chat/prompt/escaper.h"
#include "sluice/conversation.h"

namespace sluice::chat {

struct VariableStyle {
  bool arguments_as_text = false;  // a JSON string; most templates want an object
  bool content_as_parts = false;
  bool empty_reasoning = false;  // every assistant message has the field
  bool nine_letter_ids = false;
  bool fills_missing_fields = false;  // adds the tool fields that the client left out
};

// With `continues`, the last message is a prefill. Each content is a string, whatever the style.
json::array message_variables(std::span<const Message> messages, bool continues, const VariableStyle& style,
                              const Escaper& escaper);

// Null when no tool goes into the prompt.
json::value tool_variables(std::span<const Tool> tools, const VariableStyle& style, const Escaper& escaper);

// The server's defaults, then `thinking`, then the request's own `chat_template_kwargs`. Throws
// RequestError if those are not an object.
json::object merge_template_kwargs(const json::object& defaults, const Thinking& thinking,
                                   const Conversation& conversation);

}  // namespace sluice::chat
