// A graph pass that adds the ops through which LoRA adapters apply.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "models/model.h"

namespace sluice::models {

// Inserts an op::Lora after each linear layer in `targets`, which is keyed by node index. `kept` are values
// of the graph, and become those of the new one.
void insert_lora_ops(Model& model, const std::vector<std::pair<int, LoraTarget>>& targets,
                     std::span<Value> kept);

}  // namespace sluice::models
