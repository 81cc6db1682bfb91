// A custom tool's own grammar, as part of the grammar of a call. llguidance's lexer does not backtrack, so a
// grammar with no recursion becomes a single lexeme, together with whatever closes the value.
#pragma once

#include <string>

#include "chat/dialects/dialect.h"
#include "chat/grammar/lark.h"
#include "sluice/conversation.h"

namespace sluice::chat {

// An expression for the value of the argument `input`, from the end of its key. Throws std::runtime_error for
// bad syntax, and for what llguidance adds to Lark.
std::string tool_input_value(Lark& lark, const ToolCallFormat& format, const OutputFormat& input);

}  // namespace sluice::chat
