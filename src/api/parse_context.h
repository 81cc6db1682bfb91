// vLLM's `parse_context`: what a generate request carries of the chat that it was rendered from, so that its
// reply is guided and parsed as that chat's would be.
#pragma once

#include "api/field.h"
#include "sluice/conversation.h"

namespace sluice::api {

// `body` is the request that `conversation` was read from.
json::object parse_context(const Conversation& conversation, const Field& body);

// It has a single message, which is empty unless the reply continues it.
Conversation read_parse_context(const Field& context);

}  // namespace sluice::api
