// A MoE layer, with the rows sorted so that each expert's weights are read once.
#pragma once

#include <memory>

#include "backends/cpu/stages/rowwise.h"
#include "backends/cpu/weights.h"

namespace sluice::cpu {

RowFunction router_function(const op::TopKRouter& op, int experts, const Operands& operands,
                            Workspace& workspace);

// The inputs are x in gate_proj's InputFormat, x in up_proj's, and the router's result.
std::unique_ptr<Stage> moe_stage(const op::Experts& op, int top_k, const Operands& operands,
                                 const Weights& weights, Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
