// A server's models, and what they share.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/http_metrics.h"
#include "server/model_pool.h"
#include "server/serving.h"

namespace sluice::server {

struct ModelsSpec {
  std::vector<ModelSpec> models;
  // Otherwise there is one, which is loaded at start-up.
  bool loads_on_demand = false;
  std::optional<size_t> budget_bytes;
};

// Any thread may call any method.
class Models {
 public:
  // Connects to the tool servers, and then opens the models as ModelPool does. `workers` must outlive it.
  Models(const Options& options, WorkerPool& workers, ModelsSpec spec);

  const std::vector<std::unique_ptr<Serving>>& all() const { return models_; }
  Serving& front() const { return *models_.front(); }
  ModelPool& pool() { return pool_; }
  HttpMetrics& http_metrics() { return http_metrics_; }

  // By a name of its own or of one of its adapters. Null if there is none.
  Serving* find(std::string_view name) const;
  std::vector<std::string> served_names() const;
  int open_sequences() const;
  // Whether an engine has stopped advancing.
  bool is_stalled() const;
  // In Prometheus' text format.
  std::string scrape() const;

 private:
  // Each member may use those above it until it is destroyed.
  HttpMetrics http_metrics_;
  std::unique_ptr<Tracer> tracer_;             // may be null
  std::unique_ptr<ToolServers> tool_servers_;  // may be null
  std::vector<std::unique_ptr<Serving>> models_;
  ModelPool pool_;
  WorkerPool tool_threads_;
  StoredResponses responses_;
};

}  // namespace sluice::server
