// The engine's settings, in vLLM's words where it has them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "engine/kv_cache/observer.h"
#include "executor/scheduler_hints.h"

namespace sluice::engine {

class KvConnector;

// Drafts come from the draft model if the engine was given one, and else from n-gram lookup.
struct SpeculationOptions {
  int num_speculative_tokens = 0;  // the most drafted in one step; 0 turns speculation off
  int prompt_lookup_min = 2;
  int prompt_lookup_max = 5;
};

struct DiskCacheOptions {
  std::filesystem::path directory;  // empty keeps nothing on disk
  uint64_t max_bytes = uint64_t{16} << 30;
  // The content of the model, and of the draft model: all that decides the cache's bits beside the layout id.
  std::string fingerprint;
  std::string draft_fingerprint;
  std::function<void(const std::string&)> warn;  // called on any thread when a write fails; may be empty
};

struct Options {
  int max_model_len = 0;
  int max_num_seqs = 256;
  int max_num_batched_tokens = 0;
  bool enable_prefix_caching = true;
  SchedulerHints hints;  // the backend's
  SpeculationOptions speculation;
  DiskCacheOptions disk_cache;
  std::shared_ptr<CacheObserver> cache_observer;  // may be null
  std::shared_ptr<KvConnector> kv_connector;      // takes the place of the disk cache's folder; may be null
};

}  // namespace sluice::engine
