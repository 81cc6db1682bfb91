// Writing keys and values to the paged KV cache (vLLM's reshape_and_cache), and attention over it.
#pragma once

#include <memory>

#include "backends/cpu/stages/rowwise.h"

namespace sluice::cpu {

RowOp kv_write_op(const op::KvWrite& op, const Operands& operands, Workspace& workspace);

// For Attention, MaskedAttention and SparseAttention.
std::unique_ptr<Stage> attention_stage(const Node& node, const Operands& operands, Workspace& workspace,
                                       int max_rows);

std::unique_ptr<Stage> indexer_stage(const Node& node, const Operands& operands, Workspace& workspace,
                                     int max_rows);

}  // namespace sluice::cpu
