// Parses JSON, Python and Gemma string literals, and streams them out as JSON.
#pragma once

#include <string>
#include <string_view>

#include "chat/parser/input.h"

namespace sluice::chat {

// Appends `byte` escaped for use inside a JSON string.
void append_escaped(char byte, std::string& json);
void append_quoted(std::string_view text, std::string& json);

enum class LiteralSyntax { kJson, kGemma, kPython };

// At a single or double quote. In Gemma's syntax, `delimiter` may close the string too.
Task read_quoted_string(Input& input, LiteralSyntax syntax, std::string_view delimiter, std::string& json);

// The cursor must be at Gemma's string delimiter. `closers` are the brackets that would end the call here;
// they are used to recover from a string that is never closed.
Task read_gemma_string(Input& input, std::string_view delimiter, std::string closers, std::string& json);

}  // namespace sluice::chat
