// POST /v1/chat/completions.
#pragma once

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_chat_completion(const Field& body, const Context& context);

// The messages, tools and template fields alone, as /tokenize takes them.
Conversation read_chat_conversation(const Field& body, bool takes_images = false);

}  // namespace sluice::api
