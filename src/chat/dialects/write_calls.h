// Writes tool calls as a dialect's model would.
#pragma once

#include <span>
#include <string>

#include "chat/dialects/dialect.h"
#include "chat/schema.h"
#include "sluice/conversation.h"

namespace sluice::chat {

// As Python's json.dumps writes it, with a space after each comma and colon.
std::string spaced_json(const json::value& value);

// From the marker that opens the calls to the one that closes them. Each call's arguments must be the text of
// a JSON object.
std::string write_calls(const Dialect& dialect, const ToolCallFormat& format,
                        std::span<const ToolCall> calls);

}  // namespace sluice::chat
