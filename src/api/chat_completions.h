// POST /v1/chat/completions.
#pragma once

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_chat_completion(const Field& body, const Context& context);
// vLLM's /v1/chat/completions/batch, whose `messages` is a list of conversations.
Call read_chat_batch(const Field& body, const Context& context);

// For /inference/v1/generate with the `output_mode` derender: a chat's choices in that route's envelope.
std::unique_ptr<Writer> make_derender_writer(const Field& body, const Context& context);

// The messages, tools and template fields alone, as /tokenize takes them.
Conversation read_chat_conversation(const Field& body, bool takes_images = false,
                                    std::string_view chat_template = {});

// For a body with several conversations: the `messages` of each, and then each one whole.
std::vector<Field> conversations_of(const Field& body, const Field& messages, size_t limit);
Conversation read_conversation(const Field& body, const Field& messages, bool takes_images,
                               std::string_view chat_template);

}  // namespace sluice::api
