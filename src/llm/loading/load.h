// From EngineArgs to a running LLM.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "engine/kv_cache/observer.h"
#include "engine/kv_transfer/kv_connector.h"
#include "llm/stat_logger.h"
#include "models/model.h"
#include "sluice/llm.h"

namespace sluice::llm {

// A replay script has no context length of its own. This one holds what agents send.
inline constexpr int kReplayMaxModelLen = 131072;

// How a server watches the engine.
struct Hooks {
  StatLogger* stat_logger = nullptr;  // must outlive the LLM
  // Called only for a model that generates text. It may give null.
  std::function<std::shared_ptr<engine::CacheObserver>()> make_cache_observer;
  std::shared_ptr<engine::KvConnector> kv_connector;  // `load` sets it, for all of a model's engines
  // If set, it finds the model's files in place of locate_checked.
  std::function<std::filesystem::path(const EngineArgs&)> locate;
};

// The checkpoint's own, unless the settings ask for another.
models::RunnerType choose_runner_type(const ModelConfig& config, const std::filesystem::path& location);

// Logs what it chose. Throws as LLM's constructor does, with one line that names the cause and the remedy.
LLM load(const EngineArgs& args, const Hooks& hooks = {});

// For a tensor-parallel rank other than 0: computes its shard of each step, until rank 0 stops.
void run_worker_rank(const EngineArgs& args);

}  // namespace sluice::llm
