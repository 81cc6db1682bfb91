// Writing keys and values to their pages, and attending over them.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/stages/rowwise.h"

namespace sluice::cpu {

RowFunction kv_write_function(const op::KvWrite& op, const Operands& operands, Workshop& workshop);

// With no `sight` it is causal.
std::unique_ptr<Stage> attention_stage(const op::Attend& op, std::optional<op::AttendSpan::Sight> sight,
                                       int width, const Operands& operands, Workshop& workshop, int max_rows);

}  // namespace sluice::cpu
