// What /metrics and the periodic log line report. One table in metrics.cpp names every metric.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/stats.h"
#include "llm/stat_logger.h"

namespace prometheus {
struct MetricFamily;
}

namespace sluice::server {

struct CacheInfo {
  int block_size = 0;
  int blocks = 0;
  bool prefix_caching = false;
  std::string dtype;
  uint64_t image_queries = 0;
  uint64_t image_hits = 0;
  int max_loras = 0;  // in one batch; 0 without --enable-lora
  int max_model_len = 0;
  int sleep_level = 0;  // 1 or 2 while the model is unloaded for a sleep
};

// Any thread may call any method, and none waits for the engine.
class Metrics final : public llm::StatLogger {
 public:
  explicit Metrics(std::string model_name);
  ~Metrics() override;

  void on_prompt(int tokens, int cached_tokens) override;
  void on_token(double seconds, bool first) override;
  void on_finish(const llm::FinishedRequestStats& report) override;
  void on_rejection() override;
  void enable_kv_block_times() override;
  void on_kv_block_time(llm::KvBlockTime kind, double seconds) override;
  std::shared_ptr<void> track_adapter(const std::string& name, bool running) override;

  std::vector<prometheus::MetricFamily> collect(const engine::Stats& stats, const CacheInfo& cache) const;
  // The same in Prometheus' text format.
  std::string scrape(const engine::Stats& stats, const CacheInfo& cache) const;
  // Covers the `seconds` since the last call. Empty if the server has been idle since.
  std::string summary(const engine::Stats& stats, double seconds);

  struct Totals;

 private:
  std::string model_name_;
  std::unique_ptr<Totals> totals_;
};

}  // namespace sluice::server
