// The ops that carry a sequence's state from token to token.
#pragma once

#include <memory>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

// For any op with a state slot. `state_offset` is its place in the slot.
std::unique_ptr<Stage> recurrent_stage(const Node& node, size_t state_offset, const Operands& operands,
                                       Workspace& workspace);

}  // namespace sluice::cpu
