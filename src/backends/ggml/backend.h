// Runs a graph on ggml's devices.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/ggml/devices.h"
#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::ggml {

struct Options {
  std::vector<std::string> devices;  // the first layers go to the first
  // `float32` widens the weights and avoids ggml's f16 shortcuts. `fp8_cache` stores Q8_0.
  Precision precision;
  // For uploading weights and for sampling. ggml's CPU device starts as many threads of its own.
  std::shared_ptr<ThreadPool> pool;
};

// What a model takes of one device.
struct DeviceUsage {
  size_t weight_bytes = 0;
  size_t working_bytes = 0;   // for the activations of the largest step
  double cache_fraction = 0;  // the most that it holds of any one pool
  int stateful_layers = 0;    // those that keep keys and values, or recurrent state
};

struct Footprint {
  CacheLayout layout;
  std::vector<DeviceUsage> usage;  // for each of Options::devices
  std::vector<std::string> notes;  // the weights' types, and any slower or less exact path that is taken
};

// Reads no weight, and ignores the pools' sizes in `limits`. Like `compile`, it throws Unsupported.
Footprint footprint(const Graph& graph, const Limits& limits, const Options& options);

std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits, const Options& options);

class GgmlBackend final : public Backend {
 public:
  GgmlBackend(const Precision& precision, std::shared_ptr<ThreadPool> pool, std::vector<DeviceInfo> devices);

  std::string kernels() const override;
  std::string summary() const override { return "on " + kernels(); }
  SchedulerHints hints() const override;
  MemoryProfile profile(const Graph& graph, const Limits& limits) const override;
  std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const override;

 private:
  Options options_;
  std::vector<DeviceInfo> devices_;
};

}  // namespace sluice::ggml
