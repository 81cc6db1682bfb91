// The engine's settings, in vLLM's words where it has them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "engine/kv_cache/observer.h"
#include "executor/scheduler_hints.h"

namespace sluice {
class ModelRunner;
}

namespace sluice::engine {

class Cache;
class Drafter;
class KvConnector;

struct LookupOptions {
  int max_tokens = 0;  // the longest draft; 0 turns lookup off
  int min_match = 1;
  int max_match = 64;
  // The bounds on the finished replies that are kept.
  int corpus_tokens = 0;
  int max_cached_requests = 0;
};

struct SpeculationOptions {
  int num_speculative_tokens = 0;  // the longest draft of a draft model or a head; 0 uses neither
  LookupOptions lookup;
  // Makes the drafter of an MTP or EAGLE head, from the target's runner and cache. May be empty.
  std::function<std::unique_ptr<Drafter>(ModelRunner&, Cache&)> make_head;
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
  bool async_scheduling = false;  // where the runner can, and there is no draft model or head
  SchedulerHints hints;           // the backend's
  SpeculationOptions speculation;
  DiskCacheOptions disk_cache;
  std::shared_ptr<CacheObserver> cache_observer;  // may be null
  std::shared_ptr<KvConnector> kv_connector;      // takes the place of the disk cache's folder; may be null
};

}  // namespace sluice::engine
