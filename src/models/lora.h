// LoRA adapters as PEFT saves them.
#pragma once

#include <filesystem>
#include <span>

#include "models/model.h"

namespace sluice::models {

struct Lora {
  std::vector<LowRank> sites;  // with the scale taken into `up`
  int tower_tensors = 0;       // those for an image or audio encoder, which are left out
};

// Throws std::runtime_error with one line, for anything that would not give PEFT's results.
Lora read_lora(const std::filesystem::path& folder, std::span<const AdapterSite> sites);

}  // namespace sluice::models
