// The grammar of a dialect's tool calls.
#pragma once

#include <span>
#include <string>

#include "chat/dialects/dialect.h"
#include "chat/grammar/arguments.h"

namespace sluice::chat {

// A Lark grammar from the marker that opens tool calls to the one that closes them. `repeats` allows any
// number of calls. For Harmony it matches one whole message. See ArgumentGrammar for `check`.
std::string call_grammar(const Dialect& dialect, std::span<const CallableTool> tools, bool repeats,
                         const CompileCheck& check);

// A regex for the header of a message to any recipient that the regex `names` matches.
std::string header_pattern(const Recipients& recipients, const std::string& names);

}  // namespace sluice::chat
