// Sets up models that do something other than generate text. They run on this machine's CPU.
#pragma once

#include <filesystem>
#include <functional>

#include "cli/engine_setup.h"
#include "models/model.h"
#include "server/app.h"

namespace sluice::cli {

// The model's own, unless the flags ask for another.
models::RunnerType choose_purpose(const Settings& settings, const std::filesystem::path& location);

// To be called once, with the service whose runner has taken the engine.
using ExtrasMaker = std::function<server::Extras(service::Service&)>;

// As start_engine.
EngineSetup start_pooling(const Settings& settings, const std::filesystem::path& location,
                          ExtrasMaker& make_extras);
EngineSetup start_transcribing(const Settings& settings, const std::filesystem::path& location,
                               ExtrasMaker& make_extras);

}  // namespace sluice::cli
