// A mixture of experts, with the rows sorted so that each expert's weights are read once.
#pragma once

#include <memory>

#include "backends/cpu/stages/stage.h"
#include "backends/cpu/weights.h"

namespace sluice::cpu {

// The inputs are x in the form that the gates take, x in the form that the ups take, and the route.
std::unique_ptr<Stage> experts_stage(const op::Experts& op, int top_k, const Operands& operands,
                                     const Weights& weights, Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
