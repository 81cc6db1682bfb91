// How much memory the KV cache gets, and how long a context that allows.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/options.h"
#include "executor/backend.h"
#include "models/model.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

struct MemoryPlan {
  int max_model_len = 0;
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  std::vector<Limits> limits;         // for each profile
  size_t working_bytes = 0;           // of host memory: activations, the tokenizer, and requests in flight
  size_t encoder_bytes = 0;           // set aside for the image encoder
  std::vector<std::string> warnings;  // for the log
};

// What the model's image encoder takes of host memory on the largest image, weights included. It is 0 for a
// model without one. It reads no weight.
size_t image_encoder_bytes(const EngineArgs& args, const models::Model& model);
// The same on any backend, of its own memory.
size_t image_encoder_bytes(const Backend& backend, const models::Vision& vision);

// For one sequence of `max_model_len`, in all the models' caches together.
size_t min_cache_bytes(const std::vector<MemoryProfile>& profiles, const engine::Options& options);

// The most that any device lacks for the models, and for a cache that holds one sequence.
size_t device_shortfall(const std::vector<MemoryProfile>& profiles, const CacheConfig& config,
                        const engine::Options& options);

// `profiles` are the model's, and its draft model's if it has one. With `auto_fit`, max_model_len is lowered
// until one sequence fits. Throws std::runtime_error, with one line that names the remedy, when there is too
// little memory.
MemoryPlan plan_memory(const std::vector<MemoryProfile>& profiles, const CacheConfig& config,
                       engine::Options options, bool auto_fit, size_t encoder_bytes = 0);

}  // namespace sluice::llm
