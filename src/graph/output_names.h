// The names of a graph's outputs.
#pragma once

#include <string_view>

namespace sluice {

// The last node of every graph: a generating model's logits, or an encoder's embeddings.
inline constexpr std::string_view kMainOutput = "output";
// The input of a generating model's lm_head.
inline constexpr std::string_view kHiddenStates = "hidden_states";
// What a draft head takes as the input embedding of the next token. The target has it, and so has the head.
inline constexpr std::string_view kDraftHiddenStates = "draft_hidden_states";

}  // namespace sluice
