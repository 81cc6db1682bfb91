// How much memory the KV cache gets, and how long a context that allows.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/options.h"
#include "executor/backend.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

struct MemoryPlan {
  int max_model_len = 0;
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  std::vector<Limits> limits;  // for each profile
};

// `profiles` are the model's, and its draft model's if it has one. With `auto_fit`, max_model_len is lowered
// until one sequence fits. Throws std::runtime_error, with one line that names the remedy, when there is too
// little memory.
MemoryPlan plan_memory(const std::vector<MemoryProfile>& profiles, const CacheConfig& config,
                       engine::Options options, bool auto_fit);

}  // namespace sluice::llm
