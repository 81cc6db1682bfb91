#include "cli/target.h"

#include <fmt/format.h>

#include "base/log.h"
#include "cli/devices.h"
#include "cli/options.h"
#include "cli/ranks.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

using Graphs = std::vector<const Graph*>;

class BackendTarget final : public Target {
 public:
  BackendTarget(std::unique_ptr<Backend> backend, Graphs graphs, const Limits& steps)
      : backend_(std::move(backend)), graphs_(std::move(graphs)) {
    for (const Graph* graph : graphs_) {
      const MemoryProfile profile = backend_->profile(*graph, steps);
      for (const std::string& note : profile.notes) log::info(note);
      memory_.available = profile.available_bytes;
      memory_.weight_bytes += profile.weight_bytes;
      memory_.layouts.push_back(profile.layout);
      for (size_t index = 0; index < memory_.devices.size(); ++index) {
        DeviceMemory& device = memory_.devices[index];
        device.taken_bytes += profile.devices[index].taken_bytes;
        device.cache_fraction = std::max(device.cache_fraction, profile.devices[index].cache_fraction);
      }
      if (memory_.devices.empty()) memory_.devices = profile.devices;
    }
  }

  std::string kernels() const override { return backend_->kernels(); }
  std::string summary() const override { return backend_->summary(); }
  MemoryRequest memory() const override { return memory_; }

  std::unique_ptr<ModelRunner> compile(size_t graph, const Limits& limits) const override {
    return backend_->compile(*graphs_[graph], limits);
  }

 private:
  std::unique_ptr<Backend> backend_;
  Graphs graphs_;
  MemoryRequest memory_;
};

}  // namespace

std::unique_ptr<Target> make_target(std::unique_ptr<Backend> backend, const Graphs& graphs,
                                    const Limits& steps) {
  return std::make_unique<BackendTarget>(std::move(backend), graphs, steps);
}

std::unique_ptr<Target> choose_target(const Settings& settings, const Graphs& graphs, const Limits& steps) {
  if (rank_count() > 1) return lead_ranks(settings, graphs);
  const Precision options = backend_options(settings);
  const std::vector<ggml::DeviceInfo> devices = choose_devices(settings);
  if (parallel_size(settings) > std::max<int>(1, devices.size())) {
    log::warning(fmt::format("the parallel sizes ask for {} devices, but the model runs on {}",
                             parallel_size(settings),
                             devices.empty() ? "the CPU" : std::to_string(devices.size())));
  }
  try {
    if (!devices.empty())
      return make_target(make_ggml_backend(options, compute_threads(settings), devices), graphs, steps);
  } catch (const Unsupported& unsupported) {
    if (lower_case(settings.text("--device")) != "auto")
      throw std::runtime_error(fmt::format("{}; use --device cpu", unsupported.what()));
    log::warning(fmt::format("{}, so the model runs on the CPU", unsupported.what()));
  }
  return make_target(make_cpu_backend(options, compute_threads(settings)), graphs, steps);
}

}  // namespace sluice::cli
