// Anthropic's POST /v1/messages.
#pragma once

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_messages(const Field& body, const Context& context);

// The part of the request that /v1/messages/count_tokens counts.
Conversation read_messages_conversation(const Field& body, bool takes_images,
                                        std::string_view chat_template = {});

std::unique_ptr<Writer> make_messages_writer(const Field& body, const Context& context);

}  // namespace sluice::api
