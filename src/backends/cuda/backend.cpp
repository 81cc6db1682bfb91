#include "backends/cuda/backend.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/adapter.h"
#include "backends/cuda/model_runner.h"
#include "backends/cuda/program.h"
#include "backends/cuda/self_check.h"
#include "base/available_memory.h"

namespace sluice::cuda {
namespace {

// The most that the device holds of any one pool.
double cache_fraction(const CacheLayout& part, const CacheLayout& whole) {
  double most = whole.state_bytes == 0 ? 0 : 1.0 * part.state_bytes / whole.state_bytes;
  for (size_t group = 0; group < whole.groups.size(); ++group)
    most = std::max(
        most, 1.0 * part.groups[group].block_bytes / std::max<size_t>(1, whole.groups[group].block_bytes));
  return most;
}

// The step's lists are small, but for input embeddings.
size_t working_bytes(const DeviceProgram& program, const Limits& limits) {
  size_t embeddings = 0;
  for (const RowNeeds& needs : program.row_needs)
    embeddings = std::max<size_t>(embeddings, needs.embedding_width);
  return program.activation_bytes + embeddings * sizeof(float) * limits.max_batch_tokens;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(RunnerOptions options, bool self_check)
      : options_(std::move(options)), self_check_(self_check) {}

  std::string kernels() const override {
    std::string names = "CUDA " + build_id();
    for (const DevicePtr& device : options_.devices)
      names += " sm_" + std::to_string(device->info().compute_capability);
    return names;
  }

  std::string summary() const override {
    std::string names;
    for (const DevicePtr& device : options_.devices)
      names += (names.empty() ? "on " : ", ") + device->info().name;
    return names;
  }

  // The step sizes are vLLM's defaults for a server. The rest are estimates, which no GPU has timed.
  SchedulerHints hints() const override {
    const bool is_large = options_.devices.front()->info().total_bytes >= size_t{70} << 30;
    return {.step_tokens = is_large ? 8192 : 2048,
            .max_step_tokens = 16384,
            .max_pause_seconds = 0.2,
            .memory_bound_rows = 64,
            .is_batch_invariant = true};
  }

  MemoryProfile profile(const Graph& graph, const Limits& limits) const override {
    const Program program(graph, limits, options_.precision, infos_of(options_.devices));
    MemoryProfile profile{.layout = program.cache.whole};
    if (options_.devices.size() > 1) {
      profile.notes.push_back(
          "the model is split by layers over " + std::to_string(options_.devices.size()) +
          " devices, which take turns in each step: that adds their memory, not their speed");
    }
    for (size_t index = 0; index < options_.devices.size(); ++index) {
      const DevicePtr& device = options_.devices[index];
      if (self_check_) check_kernels(graph, {{device}, options_.precision, options_.pool});
      const DeviceInfo& info = device->info();
      const Weights& weights = program.devices[index].weights;
      const size_t working = working_bytes(program.devices[index], limits);
      profile.weight_bytes += weights.bytes();
      profile.devices.push_back({info.name, device->free_bytes(), info.total_bytes, weights.bytes() + working,
                                 cache_fraction(program.cache.parts[index], program.cache.whole)});
      std::string formats;
      for (const auto& [name, bytes] : weights.formats())
        formats += (formats.empty() ? " (" : ", ") + bytes_text(bytes) + " as " + name;
      profile.notes.push_back(info.name + " (" + info.description + "): " + bytes_text(weights.bytes()) +
                              " of weights" + formats + (formats.empty() ? ", " : "), ") +
                              bytes_text(working) + " for activations");
    }
    return profile;
  }

  std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const override {
    return make_model_runner(graph, limits, options_);
  }

  std::shared_ptr<const Adapter> pack_adapter(const std::vector<LowRank>& sites) const override {
    return std::make_shared<DeviceAdapter>(sites, options_.devices);
  }

 private:
  RunnerOptions options_;
  bool self_check_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Precision& precision, std::shared_ptr<ThreadPool> pool,
                                      const std::vector<DeviceInfo>& devices, bool self_check) {
  if (devices.empty()) throw std::invalid_argument("the CUDA backend needs at least one device");
  RunnerOptions options{.precision = precision, .pool = std::move(pool)};
  for (const DeviceInfo& device : devices) options.devices.push_back(Device::open(device));
  return std::make_unique<CudaBackend>(std::move(options), self_check);
}

}  // namespace sluice::cuda
