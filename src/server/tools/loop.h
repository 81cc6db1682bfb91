// A reply in which the model calls hosted tools: its turns and their results, as the outputs of one choice.
#pragma once

#include <functional>

#include "base/worker_pool.h"
#include "llm/request_queue.h"
#include "server/tools/servers.h"
#include "sluice/generate_request.h"
#include "sluice/request_stream.h"

namespace sluice::server {

using StartTurn = std::function<std::unique_ptr<RequestStream>(const GenerateRequest&)>;

// Calls wait on `threads`, which also start the turns after the first. Throws what that one's start throws.
// A call takes a slot in `queue`, so that its limit and a shutdown's wait cover it.
std::unique_ptr<RequestStream> start_tool_loop(GenerateRequest generation, StartTurn start_turn,
                                               const ToolServers& servers, api::ToolHeaders headers,
                                               WorkerPool& threads, llm::RequestQueue& queue);

}  // namespace sluice::server
