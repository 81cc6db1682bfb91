// Conversations as Harmony messages, in the JSON form of the `openai-harmony` package.
#pragma once

#include "chat/schema.h"
#include "sluice/conversation.h"

namespace sluice::chat {

json::array to_harmony_messages(const Conversation& conversation, const json::object& template_kwargs);

}  // namespace sluice::chat
