// Loads one model again and again: after a sleep, or after it has made room for another.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "llm/loading/load.h"
#include "llm/loading/model_plan.h"

namespace sluice::llm {

struct ReloadOptions {
  std::optional<size_t> cache_bytes;  // in place of what the settings give the KV cache
  bool same_weights = false;          // refuse files that have changed since the last load
};

// Every load reads the folder that the first one did, so a new commit on the hub changes nothing. For one
// thread at a time.
class Reloader {
 public:
  using Load = std::function<LLM(const EngineArgs&, const Hooks&)>;

  explicit Reloader(EngineArgs args, Hooks hooks = {}, Load load = llm::load)
      : args_(std::move(args)), hooks_(std::move(hooks)), load_(std::move(load)) {}

  // Tensor-parallel ranks end with their model, and a replay script has no weights.
  bool can_unload() const;

  // As plan_model. With `may_download`, it fetches a model that cannot be measured from afar.
  ModelPlan plan(bool may_download);
  // Unlike `load`, it does not ask whether the model fits in the memory that is free now.
  void download();
  // Throws as llm::load does, and RequestError if the weights must be the same and are not.
  LLM load(const ReloadOptions& options = {});
  // Call before destroying the LLM, to have the next one load the LoRA adapters that this one has.
  void keep_adapters(const LLM& loaded);

 private:
  std::string files_stamp() const;

  EngineArgs args_;
  Hooks hooks_;
  Load load_;
  std::filesystem::path location_;
  std::string stamp_;
  std::optional<std::vector<LoraModule>> adapters_;
  uint64_t loads_ = 0;
};

// Gives the system what the allocator has kept of a destroyed LLM.
void release_freed_memory();

}  // namespace sluice::llm
