// One served model, with what the APIs add to it: names, metrics, traces and hosted tools. It lasts while its
// LLM is loaded and unloaded. It knows nothing of sockets, so `run-batch` uses it too.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/field.h"
#include "api/writer.h"
#include "base/worker_pool.h"
#include "llm/async_llm.h"
#include "llm/loading/reloader.h"
#include "server/metrics.h"
#include "server/options.h"
#include "server/request_record.h"
#include "server/stored_responses.h"
#include "sluice/llm.h"

namespace sluice::server {

// Keeps a model loaded until its last copy is released.
using Lease = std::shared_ptr<void>;

// Where a GenerateRequest came from.
struct Origin {
  llm::RecordedRequest recorded;
  TraceContext trace;
  api::ToolHeaders tool_headers;
  Lease lease;
  std::shared_ptr<RequestRecord> record;  // may be null
  std::string reply_id;                   // by which it can be aborted; may be empty
};

struct SelectedModel {
  api::Context context;
  std::string adapter;  // empty for the base model
};

struct ModelSpec {
  Options options;
  EngineArgs args;
  llm::Hooks hooks;     // without the stat logger
  bool pinned = false;  // it is loaded at start-up, and never makes room for another
  llm::Reloader::Load load = llm::load;
};

// What the models of one server share.
struct Services {
  WorkerPool& pool;
  Tracer* tracer;             // may be null
  ToolServers* tool_servers;  // may be null
  WorkerPool& tool_threads;
  StoredResponses& responses;
};

// What is known of a model, loaded or not.
struct ModelCard {
  std::string root;
  std::vector<std::string> tasks;  // as AsyncLLM::supported_tasks; empty if the model could not be read
  int max_model_len = 0;
  bool takes_images = false;
  bool takes_adapters = false;
  bool supports_infill = false;
  bool has_disk_cache = false;

  bool has_task(std::string_view task) const;
};

// Any thread may call any method, except those that say otherwise.
class Serving {
 public:
  // Loads nothing.
  Serving(ModelSpec spec, const Services& services);

  const Options& options() const { return options_; }
  const std::string& name() const { return options_.model_names.front(); }
  bool is_pinned() const { return pinned_; }
  WorkerPool& pool() const { return services_.pool; }
  Metrics& metrics() { return metrics_; }
  StoredResponses& responses() const { return services_.responses; }

  ModelCard card() const;
  std::vector<LoraModule> adapter_list() const;
  // The model's own names, then its adapters'.
  std::vector<std::string> served_names() const;
  // Its counters run on from one load to the next.
  engine::Stats stats() const;
  CacheInfo cache_info() const;
  // Running or waiting.
  int open_sequences() const;

  // These are for ModelPool, which calls them for one thread at a time.
  llm::Reloader& reloader() { return reloader_; }
  void describe(const llm::ModelPlan& plan, int max_model_len);
  void load(const llm::ReloadOptions& options);
  void unload();

  // The rest need the model loaded: the caller holds a Lease.
  LLM& llm() { return *llm_; }
  llm::AsyncLLM& async_llm() const { return llm_->impl(); }
  // By the body's `model`. Throws RequestError if that is not served.
  SelectedModel select_model(const api::Field& body) const;
  // Has the body only if requests are being recorded.
  llm::RecordedRequest recorded(std::string_view route, const api::Field& body) const;
  // As AsyncLLM's, but it also runs hosted tools and exports traces.
  std::unique_ptr<RequestStream> submit(const GenerateRequest& request, bool streamed, Origin origin);

  std::atomic<bool> paused = false;     // or asleep
  std::atomic<bool> refusing = false;   // paused, in a mode that turns new requests away
  std::set<std::string> sleeping_tags;  // that /wake_up has yet to name; for the routes of Scope::kSleep

 private:
  std::vector<LoraModule> adapters() const;

  // Each member may use those above it until it is destroyed.
  const Options options_;
  const bool pinned_;
  const Services services_;
  Metrics metrics_;
  llm::Reloader reloader_;

  mutable std::mutex mutex_;  // for the rest
  ModelCard card_;
  std::vector<LoraModule> unloaded_adapters_;  // that the next load will bring
  engine::Stats earlier_stats_;                // of the engines that have been unloaded
  std::optional<LLM> llm_;
};

// The error for a `model` that is none of `names`.
RequestError unknown_model(std::string_view model, const std::vector<std::string>& names);

}  // namespace sluice::server
