// What a model needs, found without reading its weights.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "executor/backend.h"
#include "models/model.h"

namespace sluice::llm {

struct Measurement {
  models::Model model;
  int max_context = 0;                  // the longest that the settings would allow
  std::vector<MemoryProfile> profiles;  // the model's, and its draft model's
  engine::Options options;
  size_t vision_weight_bytes = 0;
  size_t vision_bytes = 0;                        // with the activations of the largest image
  std::optional<int64_t> cache_bytes;             // where the memory plan does not decide it
  std::vector<std::string> tasks = {"generate"};  // as AsyncLLM::supported_tasks
};

}  // namespace sluice::llm
