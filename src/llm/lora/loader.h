// Reads LoRA adapters from folders or the hub, and packs them for a backend.
#pragma once

#include <memory>

#include "executor/backend.h"
#include "llm/lora/registry.h"
#include "models/model.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// A registry that holds those of `lora_modules`, and can load more.
std::unique_ptr<LoraRegistry> load_loras(const EngineArgs& args, const models::Model& model,
                                         std::shared_ptr<const Backend> backend);

}  // namespace sluice::llm
