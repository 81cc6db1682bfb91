// An LLM, with what the APIs add to it: model names, metrics, traces, hosted tools and stored responses. It
// knows nothing of sockets, so `run-batch` uses it too.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "api/field.h"
#include "api/writer.h"
#include "base/worker_pool.h"
#include "llm/async_llm.h"
#include "server/metrics.h"
#include "server/options.h"
#include "server/stored_responses.h"
#include "sluice/llm.h"

namespace sluice::server {

// Where a GenerateRequest came from.
struct Origin {
  llm::RecordedRequest recorded;
  TraceContext trace;
  api::ToolHeaders tool_headers;
};

struct SelectedModel {
  api::Context context;
  std::string adapter;  // empty for the base model
};

// The LLM must report to the logger that it is given.
using LoadModel = std::function<LLM(llm::StatLogger&)>;

// Any thread may call any method.
class Serving {
 public:
  // Connects to the tool servers, and then loads the model. `options` and `pool` must outlive it.
  Serving(const Options& options, WorkerPool& pool, const LoadModel& load);

  const Options& options() const { return options_; }
  WorkerPool& pool() const { return pool_; }
  Metrics& metrics() { return metrics_; }
  LLM& llm() { return llm_; }
  llm::AsyncLLM& async_llm() const { return llm_.impl(); }
  StoredResponses& responses() { return responses_; }

  // The model's own names, then its adapters'.
  std::vector<std::string> served_names() const;
  // By the body's `model`. Throws RequestError if that is not served.
  SelectedModel select_model(const api::Field& body) const;
  // Has the body only if requests are being recorded.
  llm::RecordedRequest recorded(std::string_view route, const api::Field& body) const;

  // As AsyncLLM's, but it also runs hosted tools and exports traces.
  std::unique_ptr<RequestStream> submit(const GenerateRequest& request, bool streamed, Origin origin);

  std::atomic<bool> refusing = false;  // paused, in a mode that turns new requests away

 private:
  // Each member may use those above it until it is destroyed.
  const Options& options_;
  WorkerPool& pool_;
  Metrics metrics_;
  std::unique_ptr<Tracer> tracer_;             // may be null
  std::unique_ptr<ToolServers> tool_servers_;  // may be null
  LLM llm_;
  WorkerPool tool_threads_;
  StoredResponses responses_;
};

}  // namespace sluice::server
