// A reply in which the model calls hosted tools: its turns and their results, as the updates of one choice.
#pragma once

#include <atomic>

#include "base/worker_pool.h"
#include "service/tools/servers.h"
#include "sluice/generate_request.h"
#include "sluice/request_stream.h"

namespace sluice::service {

using StartTurn = std::function<std::unique_ptr<RequestStream>(const GenerateRequest&)>;

bool offers_hosted_tools(const GenerateRequest& generation);

// Calls wait on `threads`, which also start the turns after the first. Throws what that one's start throws.
// A call counts among `open_sequences`, so that the queue's limit and a shutdown's wait cover it.
std::unique_ptr<RequestStream> start_tool_loop(GenerateRequest generation, StartTurn start_turn,
                                               const ToolServers& servers, WorkerPool& threads,
                                               std::atomic<int>& open_sequences);

}  // namespace sluice::service
