// The grammar of a dialect's tool calls.
#pragma once

#include <span>
#include <string>

#include "chat/dialects/dialect.h"
#include "chat/grammar/arguments.h"

namespace sluice::chat {

// Matches from the marker that opens calls to the one that closes them; with `repeats`, as often as the
// model likes. For Harmony it matches one message, from its start. See ArgumentGrammar for `check`.
std::string call_grammar(const Dialect& dialect, std::span<const CallableTool> tools, bool repeats,
                         const CompileCheck& check);

}  // namespace sluice::chat
