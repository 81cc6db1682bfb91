// LoRA adapters as PEFT saves them.
#pragma once

#include <filesystem>
#include <span>

#include "models/model.h"

namespace sluice::models {

struct Lora {
  std::vector<LowRank> sites;  // one for each LoraTarget, with the scaling folded into lora_B
  int tower_tensors = 0;       // those for a vision or audio tower, which are skipped
};

// Throws std::runtime_error with one line, for anything that would not give PEFT's results.
Lora read_lora(const std::filesystem::path& folder, std::span<const LoraTarget> targets);

}  // namespace sluice::models
