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

class CpuTarget final : public Target {
 public:
  CpuTarget(const cpu::Options& options, Graphs graphs) : backend_(options), graphs_(std::move(graphs)) {}

  std::string kernels() const override { return backend_.options().instruction_set; }
  std::string summary() const override {
    return fmt::format("{} threads, {} kernels", backend_.options().threads, kernels());
  }

  MemoryRequest memory() const override {
    MemoryRequest request{.available = available_memory()};
    for (const Graph* graph : graphs_) {
      request.weight_bytes += backend_.weight_bytes(*graph);
      request.layouts.push_back(backend_.cache_layout(*graph));
    }
    return request;
  }

  std::unique_ptr<ModelRunner> compile(size_t graph, const Limits& limits) const override {
    return backend_.compile(*graphs_[graph], limits);
  }

 private:
  cpu::Backend backend_;
  Graphs graphs_;
};

class GgmlTarget final : public Target {
 public:
  GgmlTarget(const std::vector<ggml::DeviceInfo>& devices, const cpu::Options& chosen, Graphs graphs,
             const Limits& steps)
      : options_{{},
                 cpu::Backend(chosen).options().threads,
                 chosen.float32,
                 chosen.quantization_bits,
                 chosen.fp8_cache},
        graphs_(std::move(graphs)) {
    for (const ggml::DeviceInfo& device : devices) {
      const bool is_host = device.kind == ggml::DeviceInfo::Kind::kCpu;
      // ggml's CPU device calls all of the machine's memory free.
      const size_t host_bytes = is_host ? available_memory() / 2 : 0;
      options_.devices.push_back(device.name);
      memory_.devices.push_back(
          {device.name, is_host ? host_bytes : device.free_bytes, is_host ? host_bytes : device.total_bytes});
    }
    for (const Graph* graph : graphs_) add(ggml::footprint(*graph, steps, options_), devices);
  }

  std::string kernels() const override {
    return fmt::format("{} through ggml {}", fmt::join(options_.devices, ", "), ggml::version());
  }
  std::string summary() const override { return "on " + kernels(); }
  MemoryRequest memory() const override { return memory_; }

  std::unique_ptr<ModelRunner> compile(size_t graph, const Limits& limits) const override {
    return ggml::compile(*graphs_[graph], limits, options_);
  }

 private:
  void add(const ggml::Footprint& footprint, const std::vector<ggml::DeviceInfo>& devices) {
    memory_.layouts.push_back(footprint.layout);
    if (devices.size() > 1) {
      log::info(
          fmt::format("the model is split by layers over {} devices, which take turns in each step: that "
                      "adds their memory, not their speed",
                      devices.size()));
    }
    for (size_t index = 0; index < devices.size(); ++index) {
      const ggml::Share& share = footprint.shares[index];
      DeviceMemory& memory = memory_.devices[index];
      memory_.weight_bytes += share.weight_bytes;
      memory.taken_bytes += share.weight_bytes + share.working_bytes;
      memory.cache_fraction = std::max(memory.cache_fraction, share.cache_fraction);
      log::info(fmt::format("{} ({}): {} layers, {} of weights, {} for activations", memory.name,
                            devices[index].description, share.stateful_layers, bytes_text(share.weight_bytes),
                            bytes_text(share.working_bytes)));
    }
    for (const std::string& note : footprint.notes) log::info(note);
  }

  ggml::Options options_;
  Graphs graphs_;
  MemoryRequest memory_;
};

}  // namespace

std::unique_ptr<Target> choose_target(const Settings& settings, const Graphs& graphs, const Limits& steps) {
  if (rank_count() > 1) return lead_ranks(settings, graphs);
  const cpu::Options options = backend_options(settings);
  const std::vector<ggml::DeviceInfo> devices = choose_devices(settings);
  if (parallel_size(settings) > std::max<int>(1, devices.size())) {
    log::warning(fmt::format("the parallel sizes ask for {} devices, but the model runs on {}",
                             parallel_size(settings),
                             devices.empty() ? "the CPU" : std::to_string(devices.size())));
  }
  try {
    if (!devices.empty()) return std::make_unique<GgmlTarget>(devices, options, graphs, steps);
  } catch (const ggml::Unsupported& unsupported) {
    if (lower_case(settings.text("--device")) != "auto")
      throw std::runtime_error(fmt::format("{}; use --device cpu", unsupported.what()));
    log::warning(fmt::format("{}, so the model runs on the CPU", unsupported.what()));
  }
  return std::make_unique<CpuTarget>(options, graphs);
}

}  // namespace sluice::cli
