// Works out what a chat request asks of its reply.
#pragma once

#include "chat/reply/guided_reply.h"

namespace sluice::chat {

// Throws RequestError for a tool choice or a format that cannot be met.
ReplyPlan plan_chat_reply(const Language& language, const GrammarLibrary& library, const Options& flags,
                          const Conversation& conversation, const Prompt& prompt,
                          const ReplyOptions& options);

}  // namespace sluice::chat
