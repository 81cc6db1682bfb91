// Runs a graph on the devices that ggml drives: CUDA, Vulkan, ROCm and others.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "executor/model_runner.h"
#include "graph/graph.h"

namespace sluice::ggml {

// This build has no ggml backend, or this machine no ggml that it can use. The message says which.
class Missing : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The model has an op that the backend or a device cannot run. The message names it.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// ggml calls it "CPU", which is too like the name of sluice's own backend.
inline constexpr const char* kCpuDeviceName = "ggml-cpu";

struct DeviceInfo {
  enum class Kind { kCpu, kGpu, kIntegratedGpu };

  std::string name;
  std::string description;
  std::string driver;  // "CUDA", "Vulkan" and so on
  Kind kind = Kind::kCpu;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
};

// Both open the library on the first call, and throw Missing.
std::string version();
std::vector<DeviceInfo> devices();

struct Options {
  std::vector<std::string> devices;  // the first layers go to the first
  int threads = 1;                   // for reading weights, and for ggml's CPU device
  bool float32 = false;              // widen the weights, and take no shortcut in f16
  int quantization_bits = 0;         // 8 or 4 quantizes 16- and 32-bit projections at load
  bool int8_cache = false;           // keys and values as Q8_0 rather than f16
};

// What a model takes of one device.
struct Share {
  size_t weight_bytes = 0;
  size_t working_bytes = 0;   // for the largest step
  double cache_fraction = 0;  // the most that it holds of any one pool
  int stateful_layers = 0;    // those that keep keys and values, or recurrent state
};

struct Footprint {
  CacheLayout layout;
  std::vector<Share> shares;       // for each of Options::devices
  std::vector<std::string> notes;  // the weights' types, and any slower or less exact path that is taken
};

// Reads no weight, and ignores the pools' sizes in `limits`. Like `compile`, it throws Unsupported.
Footprint footprint(const Graph& graph, const Limits& limits, const Options& options);

std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits, const Options& options);

}  // namespace sluice::ggml
