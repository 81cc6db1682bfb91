// LoRA adapters: their packed weights, and the stage that adds each sequence's own to a projection.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

std::shared_ptr<const Adapter> packed_adapter(const std::vector<LowRank>& sites, const Kernels& kernels);

// The output may be either input.
std::unique_ptr<Stage> lora_stage(const op::Lora& op, int width, const Operands& operands, int input_width,
                                  Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
