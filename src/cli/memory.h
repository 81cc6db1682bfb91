// How much memory the KV cache gets, and how long a context that allows.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "executor/backend.h"

namespace sluice::cli {

struct MemoryRequest {
  size_t available = 0;
  size_t weight_bytes = 0;
  std::vector<CacheLayout> layouts;  // the model's, and its draft model's if it has one
  // At most one of these is used, the first that is set.
  std::optional<size_t> pages;
  std::optional<size_t> cache_bytes;
  std::optional<double> utilization;
  bool may_shorten = false;           // the context, until it fits
  std::vector<DeviceMemory> devices;  // if any, these hold the model, and `available` does not count
};

struct MemoryPlan {
  int max_model_len = 0;
  size_t cache_bytes = 0;
  std::vector<Limits> limits;  // for each layout
};

// Throws std::runtime_error, with one line that names the remedy, when there is too little.
MemoryPlan plan_memory(const MemoryRequest& request, engine::Options options);

// What this process could take without swapping, within its cgroup's limit.
size_t available_memory();

std::string bytes_text(size_t bytes);

}  // namespace sluice::cli
