// Writing keys and values to the paged KV cache (vLLM's reshape_and_cache), and attention over it.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/stages/rowwise.h"

namespace sluice::cpu {

RowFunction kv_write_function(const op::KvWrite& op, const Operands& operands, Workspace& workspace);

// With no `mask` it is causal.
std::unique_ptr<Stage> attention_stage(const op::Attention& op,
                                       std::optional<op::MaskedAttention::AttentionMask> mask, int width,
                                       const Operands& operands, Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
