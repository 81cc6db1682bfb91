#include "backends/cuda/backend.h"

#include <fmt/core.h>

#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cuda/adapter.h"
#include "backends/cuda/model_runner.h"
#include "backends/cuda/profile.h"
#include "backends/cuda/self_check.h"

namespace sluice::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(RunnerOptions options, bool self_check)
      : options_(std::move(options)), self_check_(self_check) {}

  std::string kernels() const override {
    std::string names = "CUDA " + build_id();
    for (const DevicePtr& device : options_.devices)
      names += " sm_" + std::to_string(device->info().compute_capability);
    const Parallelism& parallelism = options_.parallelism;
    if (const int ranks = parallelism.ranks * parallelism.processes.count; ranks > 1)
      names += fmt::format(" in {} ranks{}", ranks, parallelism.expert_parallel ? " of whole experts" : "");
    if (parallelism.prefers_pipelining) names += " pipelined";
    if (parallelism.offload_bytes > 0) {
      names += fmt::format(", {} bytes each on {}", parallelism.offload_bytes,
                           cpu::CpuBackend(options_.precision, options_.pool).kernels());
    }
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
    MemoryProfile profile = profile_model(graph, limits, options_);
    for (const DevicePtr& device : options_.devices) {
      for (const Graph* part : {&graph, graph.draft_head()}) {
        if (self_check_ && part != nullptr)
          check_kernels(*part, {{device}, options_.precision, options_.pool});
      }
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
                                      const std::vector<DeviceInfo>& devices, const Parallelism& parallelism,
                                      bool self_check) {
  if (devices.empty()) throw std::invalid_argument("the CUDA backend needs at least one device");
  if (parallelism.ranks < 1 || devices.size() % parallelism.ranks != 0)
    throw std::invalid_argument("the ranks must have equally many devices");
  RunnerOptions options{.precision = precision, .pool = std::move(pool), .parallelism = parallelism};
  for (const DeviceInfo& device : devices) options.devices.push_back(Device::open(device));
  return std::make_unique<CudaBackend>(std::move(options), self_check);
}

}  // namespace sluice::cuda
