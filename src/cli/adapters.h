// LoRA adapters, from the flags.
#pragma once

#include "cli/settings.h"
#include "models/model.h"
#include "service/adapters.h"

namespace sluice::cli {

// Loads those of --lora-modules. Null without --enable-lora. `settings` must outlive the result.
std::shared_ptr<service::Adapters> load_adapters(const Settings& settings, const models::Model& model);

}  // namespace sluice::cli
