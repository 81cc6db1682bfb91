// Writing keys and values to their pages, and attending over them.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/stages/rowwise.h"

namespace sluice::cpu {

RowFunction kv_write_function(const op::KvWrite& op, const Operands& operands, Workspace& workspace);

// With no `sight` it is causal.
std::unique_ptr<Stage> attention_stage(const op::Attention& op,
                                       std::optional<op::MaskedAttention::AttentionMask> sight, int width,
                                       const Operands& operands, Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
