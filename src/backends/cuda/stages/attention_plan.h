// Divides a step's attention into blocks' work. Layers of the same shape share one plan.
#pragma once

#include <optional>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/step_lists.h"
#include "graph/ops.h"

namespace sluice::cuda {

struct AttentionPlan {
  // The lists that `write` fills, in order.
  enum List { kRanges, kPages, kWork, kPrefillWork, kMerges, kLists };

  void write(const StepRows& rows, ListId first, StepLists& lists) const;
  std::string key() const;

  RowSpace space = kTokenRows;
  KvCache cache;
  int pool = 0;
  int group = 0;  // query heads for each KV head
  std::optional<op::MaskedAttention::AttentionMask> mask;
  int radius = 0;
  int tile_queries = 0;
  int prefill_tile_queries = 0;  // if it is larger, long chunks go in kPrefillWork
  KvSplits splits;
  int multiprocessors = 0;
  int max_partial_rows = 0;
};

}  // namespace sluice::cuda
