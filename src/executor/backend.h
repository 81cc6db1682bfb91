// Where models run. Every kind of model is compiled through this interface.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "executor/model_runner.h"
#include "executor/scheduler_hints.h"
#include "graph/graph.h"

namespace sluice {

// The number types that a backend computes and stores in.
struct Precision {
  bool float32 = false;       // multiply in f32 throughout, with no rounding of activations
  int quantization_bits = 0;  // 8 or 4 quantizes 16- and 32-bit projections at load
  bool fp8_cache = false;     // keys and values in 8 bits rather than 16
  // With fp8_cache: integers with a scale for each token and head, where the backend has them.
  bool prefer_int8_cache = false;
};

// A device with memory of its own, and what one model takes of it.
struct DeviceMemory {
  std::string name;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  size_t taken_bytes = 0;     // by weights and activations
  double cache_fraction = 0;  // of the whole KV cache
};

// What a model needs beside its KV cache, and what there is. It is known before any weight is read.
struct MemoryProfile {
  CacheLayout layout;
  size_t weight_bytes = 0;
  size_t available_bytes = 0;         // of host memory, for the weights and the cache together
  std::vector<DeviceMemory> devices;  // if any, these hold the model, and `available_bytes` does not count
  std::vector<std::string> notes;     // for the log: the placement, and any slower or less exact path
  size_t working_bytes = 0;           // of host memory, for the activations of the largest step
  size_t offloaded_bytes = 0;         // of host memory, for weights that `devices` leave to the CPU
  bool has_draft_head = false;        // the graph has one, the backend runs it, and all of the above count it
};

// The model has an op, or the request a feature, that the backend cannot run. The message names it.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class WeightCache;

class Backend {
 public:
  virtual ~Backend() = default;

  // Whatever computes, by a name that changes when its results may. The disk cache's keys depend on it.
  virtual std::string kernels() const = 0;
  virtual std::string summary() const = 0;  // for the log
  virtual SchedulerHints hints() const = 0;

  // Reads no weight, and ignores the pools' sizes in `limits`. Like `compile`, it throws Unsupported.
  virtual MemoryProfile profile(const Graph& graph, const Limits& limits) const = 0;
  // Loads the weights. The runner does not refer to the graph, and may outlive the backend.
  virtual std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const = 0;
  // Later calls of `compile` go through it. False if this backend has no use for one.
  virtual bool use_weight_cache(const std::shared_ptr<WeightCache>& /*cache*/) { return false; }
  // For this backend's runners. `sites` is indexed by op::Lora::site. Any thread may call it.
  virtual std::shared_ptr<const Adapter> pack_adapter(const std::vector<LowRank>& /*sites*/) const {
    throw Unsupported("LoRA adapters cannot run " + summary());
  }
};

}  // namespace sluice
