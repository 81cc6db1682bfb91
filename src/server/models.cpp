#include "server/models.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>

namespace sluice::server {
namespace {

using Families = std::vector<prometheus::MetricFamily>;

// They only wait for tool servers. Further calls wait their turn.
constexpr int kToolThreads = 32;
// Far above the slowest real step, so that a busy server is not taken for a hung one.
constexpr double kStalledSeconds = 600;

std::vector<std::unique_ptr<Serving>> make_models(std::vector<ModelSpec> specs, const Services& services) {
  std::vector<std::unique_ptr<Serving>> models;
  models.reserve(specs.size());
  for (ModelSpec& spec : specs) models.push_back(std::make_unique<Serving>(std::move(spec), services));
  return models;
}

void add_residency(const std::string& model, const Residency& residency, Families& families) {
  const auto add = [&](std::string_view name, const char* help, auto value) {
    prometheus::ClientMetric metric;
    metric.label = {{"model_name", model}};
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    const bool counts = name.ends_with("_total");
    families.push_back({std::string(name),
                        help,
                        counts ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge,
                        {metric}});
  };
  add("sluice:model_loaded", "Whether the model is in memory.", residency.status == "loaded");
  add("sluice:model_loads_total", "How often it was loaded.", residency.loads);
  add("sluice:model_load_failures_total", "How often that failed.", residency.failures);
  add("sluice:model_waiting_requests", "Requests that wait for it to be loaded.", residency.waiting);
  add("sluice:model_budget_bytes", "What it holds of the models' memory budget.", residency.budget_bytes);
}

}  // namespace

Models::Models(const Options& options, WorkerPool& workers, ModelsSpec spec)
    : tracer_(options.traces.url.empty() ? nullptr : std::make_unique<Tracer>(options.traces)),
      tool_servers_(options.tools.addresses.empty() ? nullptr : std::make_unique<ToolServers>(options.tools)),
      models_(make_models(std::move(spec.models),
                          {workers, tracer_.get(), tool_servers_.get(), tool_threads_, responses_})),
      pool_(models_),
      tool_threads_(tool_servers_ ? kToolThreads : 0),
      responses_(options.store, workers) {
  spec.loads_on_demand ? pool_.open_shared(spec.budget_bytes) : pool_.open_alone();
}

Serving* Models::find(std::string_view name) const {
  // An adapter that is loaded later cannot take another model's requests.
  for (const std::unique_ptr<Serving>& model : models_) {
    if (std::ranges::count(model->options().model_names, name) > 0) return model.get();
  }
  for (const std::unique_ptr<Serving>& model : models_) {
    if (std::ranges::count(model->served_names(), name) > 0) return model.get();
  }
  return nullptr;
}

std::vector<std::string> Models::served_names() const {
  std::vector<std::string> names;
  for (const std::unique_ptr<Serving>& model : models_)
    std::ranges::copy(model->served_names(), std::back_inserter(names));
  return names;
}

int Models::open_sequences() const {
  int count = 0;
  for (const std::unique_ptr<Serving>& model : models_) count += model->open_sequences();
  return count;
}

// A paused engine counts as idle, not stalled. A stuck one never takes the pause, and so still fails.
bool Models::is_stalled() const {
  return std::ranges::any_of(models_, [](const std::unique_ptr<Serving>& model) {
    return model->stats().seconds_stalled > kStalledSeconds;
  });
}

// The format wants all of a metric's samples together.
std::string Models::scrape() const {
  Families merged;
  const std::vector<Residency> residencies = pool_.residencies();
  for (size_t index = 0; index < models_.size(); ++index) {
    const std::unique_ptr<Serving>& model = models_[index];
    const Residency& residency = residencies[index];
    CacheInfo cache = model->cache_info();
    cache.sleep_level = residency.sleep_level;
    Families families = model->metrics().collect(model->stats(), cache);
    add_residency(model->name(), residency, families);
    for (prometheus::MetricFamily& family : families) {
      const auto known = std::ranges::find(merged, family.name, &prometheus::MetricFamily::name);
      if (known == merged.end()) {
        merged.push_back(std::move(family));
      } else {
        std::ranges::move(family.metric, std::back_inserter(known->metric));
      }
    }
  }
  return prometheus::TextSerializer().Serialize(merged) + http_metrics_.scrape();
}

}  // namespace sluice::server
