// Answers from a script of raw outputs, with no model.
#pragma once

#include <memory>
#include <string_view>

#include "chat/processor.h"
#include "llm/engine_client.h"

namespace sluice::llm {

// `script` is the text of a replay file. Throws std::runtime_error, naming the line, if it is malformed.
// `processor` must outlive the result, and each request's guide must be one of its Replies.
std::unique_ptr<EngineClient> make_replay_client(const chat::Processor& processor, std::string_view script);

}  // namespace sluice::llm
