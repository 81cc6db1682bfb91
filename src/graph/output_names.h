// The names of a graph's outputs.
#pragma once

#include <string_view>

namespace sluice {

// The last node of every graph: a generating model's logits, or an encoder's embeddings.
inline constexpr std::string_view kMainOutput = "output";
// The input of a generating model's lm_head, which MTP and EAGLE heads read.
inline constexpr std::string_view kHiddenStates = "hidden_states";

}  // namespace sluice
