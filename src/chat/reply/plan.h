// Derives a reply's parser, grammars and reasoning limits from a chat request.
#pragma once

#include "chat/reply/guided_reply.h"

namespace sluice::chat {

// Throws RequestError for a tool choice or a format that cannot be met.
ReplyPlan plan_chat_reply(const ReplyContext& context, const GrammarCache& cache, const Options& flags,
                          const Conversation& conversation, const Prompt& prompt,
                          const ReplyOptions& options);

}  // namespace sluice::chat
