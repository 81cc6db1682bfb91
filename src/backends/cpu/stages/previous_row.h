// Gives each row the values of the position before it.
#pragma once

#include <memory>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

std::unique_ptr<Stage> previous_row_stage(int width, const Operands& operands, Workspace& workspace);

}  // namespace sluice::cpu
