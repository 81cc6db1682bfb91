#include "backends/ggml/backend.h"

#include <utility>

#include "base/available_memory.h"
#include "graph/extensions.h"

namespace sluice::ggml {
namespace {

void refuse_extensions(const Graph& graph) {
  if (const auto refusal = require_extensions(graph, {}, "the ggml backend")) throw Unsupported(*refusal);
}

}  // namespace

GgmlBackend::GgmlBackend(const Precision& precision, std::shared_ptr<ThreadPool> pool,
                         std::vector<DeviceInfo> devices)
    : options_{.precision = precision, .pool = std::move(pool)}, devices_(std::move(devices)) {
  if (devices_.empty()) throw std::invalid_argument("the ggml backend needs at least one device");
  for (DeviceInfo& device : devices_) {
    options_.devices.push_back(device.name);
    // ggml's CPU device calls all of the machine's memory free.
    if (device.kind == DeviceInfo::Kind::kCpu)
      device.free_bytes = device.total_bytes = available_memory() / 2;
  }
}

std::string GgmlBackend::kernels() const {
  std::string names;
  for (const std::string& name : options_.devices) names += (names.empty() ? "" : ", ") + name;
  return names + " through ggml " + version();
}

// These have not been tuned on a GPU, and equal the CPU backend's.
SchedulerHints GgmlBackend::hints() const {
  return {.step_tokens = 512,
          .max_step_tokens = 4096,
          .max_pause_seconds = 0.35,
          .memory_bound_rows = 32,
          .is_batch_invariant = false};
}

MemoryProfile GgmlBackend::profile(const Graph& graph, const Limits& limits) const {
  refuse_extensions(graph);
  const Footprint needed = footprint(graph, limits, options_);
  MemoryProfile profile{.layout = needed.layout};
  if (devices_.size() > 1) {
    profile.notes.push_back(
        "the model is split by layers over " + std::to_string(devices_.size()) +
        " devices, which take turns in each step: that adds their memory, not their speed");
  }
  for (size_t index = 0; index < devices_.size(); ++index) {
    const DeviceInfo& device = devices_[index];
    const DeviceUsage& usage = needed.usage[index];
    profile.weight_bytes += usage.weight_bytes;
    profile.devices.push_back({device.name, device.free_bytes, device.total_bytes,
                               usage.weight_bytes + usage.working_bytes, usage.cache_fraction});
    profile.notes.push_back(device.name + " (" + device.description +
                            "): " + std::to_string(usage.stateful_layers) + " layers, " +
                            bytes_text(usage.weight_bytes) + " of weights, " +
                            bytes_text(usage.working_bytes) + " for activations");
  }
  profile.notes.insert(profile.notes.end(), needed.notes.begin(), needed.notes.end());
  return profile;
}

std::unique_ptr<ModelRunner> GgmlBackend::compile(const Graph& graph, const Limits& limits) const {
  refuse_extensions(graph);
  return ggml::compile(graph, limits, options_);
}

}  // namespace sluice::ggml
