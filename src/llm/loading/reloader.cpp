#include "llm/loading/reloader.h"

#include <malloc.h>

#include "base/log.h"
#include "distributed/mpi/tensor_parallel.h"
#include "hub/hub.h"
#include "llm/async_llm.h"
#include "llm/loading/model_files.h"

namespace sluice::llm {

bool Reloader::can_unload() const { return mpi::world_size() == 1 && args_.observability.replay.empty(); }

ModelPlan Reloader::plan(bool may_download) {
  if (!args_.observability.replay.empty())
    return {.tasks = {"generate"}, .max_model_len = args_.model.max_model_len.value_or(kReplayMaxModelLen)};
  try {
    return plan_model(args_);
  } catch (const hub::ModelUnavailable&) {
    if (!may_download) throw;
    download();
    return plan_model(args_);
  }
}

void Reloader::download() {
  if (location_.empty() && args_.observability.replay.empty())
    location_ = locate(args_.model.model, args_.model.revision, true, args_.model);
}

std::string Reloader::files_stamp() const {
  return location_.empty() || has_dummy_weights(args_.model) ? "" : weights_fingerprint(location_);
}

LLM Reloader::load(const ReloadOptions& options) {
  if (options.same_weights && loads_ > 0 && files_stamp() != stamp_) {
    throw RequestError("level",
                       "the checkpoint's files changed during a sleep of level 1, which wakes only with the "
                       "same weights; sleep at level 2 to take the new ones");
  }
  EngineArgs args = args_;
  if (options.cache_bytes) args.cache.kv_cache_memory_bytes = static_cast<int64_t>(*options.cache_bytes);
  // Requests without a seed would otherwise draw the same samples after every load.
  if (args.model.seed) *args.model.seed += loads_;
  if (adapters_) {
    args.lora.enable_lora = true;
    args.lora.lora_modules.clear();
  }
  Hooks hooks = hooks_;
  hooks.locate = [this](const EngineArgs& checked) {
    if (location_.empty()) location_ = locate_checked(checked);
    return location_;
  };
  LLM loaded = load_(args, hooks);
  for (const LoraModule& adapter : adapters_.value_or(std::vector<LoraModule>())) {
    try {
      loaded.impl().loras()->load(adapter.name, adapter.path, false);
    } catch (const RequestError& error) {
      log::error(error.what());  // only its own requests fail
    }
  }
  stamp_ = files_stamp();
  ++loads_;
  return loaded;
}

void Reloader::keep_adapters(const LLM& loaded) {
  const LoraRegistry* registry = loaded.impl().loras();
  if (registry == nullptr) return;
  adapters_.emplace();
  for (const LoraAdapter& adapter : registry->list()) adapters_->push_back({adapter.name, adapter.source});
}

void release_freed_memory() { ::malloc_trim(0); }

}  // namespace sluice::llm
