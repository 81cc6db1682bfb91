// From a model's files to a running engine.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "cli/settings.h"
#include "engine/engine.h"
#include "models/model.h"
#include "server/metrics.h"

namespace sluice::cli {

// A CPU gains nothing from larger steps, and their activations would take gigabytes.
inline constexpr int kLargestStep = 4096;

struct EngineSetup {
  std::unique_ptr<engine::Engine> engine;
  int max_model_len = 0;
  int vocab_size = 0;
  std::vector<std::string> stop_tokens;  // as the vocabulary spells them
  server::CacheInfo cache;
};

// Logs what it chose. Throws std::runtime_error with one line that names the cause and the remedy.
EngineSetup start_engine(const Settings& settings, const std::filesystem::path& location,
                         const models::Model& served);

// For a rank other than 0: computes its share of each step, until rank 0 stops.
void serve_as_follower(const Settings& settings);

}  // namespace sluice::cli
