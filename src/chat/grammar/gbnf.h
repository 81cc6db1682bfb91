// Converts GBNF, the syntax of most grammars written for vLLM and llama.cpp, to Lark.
#pragma once

#include <string>
#include <string_view>

namespace sluice::chat {

bool is_gbnf(std::string_view grammar);

// Throws std::runtime_error for bad syntax.
std::string gbnf_to_lark(std::string_view grammar);

}  // namespace sluice::chat
