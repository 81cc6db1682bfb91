// The places in a graph where LoRA adapters add to it.
#pragma once

#include <utility>
#include <vector>

#include "models/model.h"

namespace sluice::models {

// Puts an op::Lora after each projection in `sites`, which names them by their nodes.
void add_adapter_sites(Model& model, const std::vector<std::pair<int, AdapterSite>>& sites);

}  // namespace sluice::models
