// The ops that carry a sequence's state from token to token. `state_offset` is their place in its slot.
#pragma once

#include <memory>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

std::unique_ptr<Stage> causal_conv_stage(const op::CausalConv& op, size_t state_offset,
                                         const Operands& operands, Workspace& workspace);

std::unique_ptr<Stage> gated_delta_stage(const op::GatedDelta& op, size_t state_offset,
                                         const Operands& operands, Workspace& workspace);

}  // namespace sluice::cpu
