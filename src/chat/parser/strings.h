// Reads strings in the forms that models write, and writes them as JSON while they arrive.
#pragma once

#include <string>
#include <string_view>

#include "chat/parser/input.h"

namespace sluice::chat {

// As part of a JSON string.
void append_escaped(char byte, std::string& json);
void append_quoted(std::string_view text, std::string& json);

enum class Syntax { kJson, kGemma, kPython };

// At a single or double quote.
Task read_quoted_string(Input& input, Syntax syntax, std::string& json);

// At Gemma's delimiter. `closers` are the brackets that would end the call here, by which a string that was
// never closed is recognised.
Task read_gemma_string(Input& input, std::string closers, std::string& json);

}  // namespace sluice::chat
