// Sums a value over the tensor-parallel ranks, all of a step's rows at once.
#pragma once

#include <memory>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

std::unique_ptr<Stage> all_reduce_stage(const op::AllReduce& op, int width, const Operands& operands,
                                        Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
