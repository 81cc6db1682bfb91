#include "llm/loading/backend_choice.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/backends.h"
#include "backends/cuda/backend.h"
#include "base/log.h"
#include "engine/engine.h"
#include "llm/loading/compute_threads.h"
#include "llm/loading/devices.h"
#include "llm/validation/checks.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

// Only the device "auto" may give way to the CPU.
void fall_back(const EngineArgs& args, const Unsupported& unsupported) {
  if (normalized_name(args.device.device) != "auto")
    throw std::runtime_error(fmt::format("{}; use --device cpu", unsupported.what()));
  log::warning(fmt::format("{}, so the model runs on the CPU", unsupported.what()));
}

}  // namespace

Precision precision_of(const EngineArgs& args) {
  const std::string& quantization = args.model.quantization;
  return {.float32 = args.model.dtype == ModelConfig::Dtype::kFloat32,
          .quantization_bits = quantization == "int8"   ? 8
                               : quantization == "int4" ? 4
                                                        : 0,
          .fp8_cache = args.cache.kv_cache_dtype != CacheConfig::Dtype::kAuto,
          .prefer_int8_cache = args.cache.kv_cache_dtype == CacheConfig::Dtype::kInt8PerTokenHead};
}

std::unique_ptr<Backend> cpu_backend(const DeviceConfig& config, const Precision& precision) {
  return make_cpu_backend(precision, compute_threads(config));
}

std::unique_ptr<Backend> single_device_backend(const EngineArgs& args, const Precision& precision,
                                               const std::vector<const Graph*>& graphs) {
  if (const std::vector<cuda::DeviceInfo> gpus = choose_cuda_devices(args); !gpus.empty()) {
    try {
      std::unique_ptr<Backend> backend =
          cuda::make_backend(precision, compute_threads(args.device), {gpus.front()});
      for (const Graph* graph : graphs) backend->profile(*graph, {1, 1, 1, 1});
      return backend;
    } catch (const Unsupported& unsupported) {
      fall_back(args, unsupported);
    }
  }
  return cpu_backend(args.device, precision);
}

engine::Options engine_options(const EngineArgs& args, const Backend& backend, int max_model_len,
                               int min_step_tokens) {
  engine::Options options;
  options.hints = backend.hints();
  options.max_model_len = max_model_len;
  options.max_num_seqs = args.scheduler.max_num_seqs;
  const int requested = args.scheduler.max_num_batched_tokens.value_or(options.hints.step_tokens);
  options.max_num_batched_tokens =
      std::min(std::max(requested, min_step_tokens), options.hints.max_step_tokens);
  if (requested < min_step_tokens)
    log::info(fmt::format("--max-num-batched-tokens is raised to {}, to hold an image", min_step_tokens));
  options.enable_prefix_caching = args.cache.enable_prefix_caching;
  return options;
}

mpi::TensorParallelConfig tensor_parallel_config(const EngineArgs& args,
                                                 const std::vector<const Graph*>& graphs) {
  if (world_size(args.parallel) != mpi::world_size()) {
    throw ConfigError(
        fmt::format("mpirun started {0} ranks, but the parallel sizes ask for {1}; "
                    "give --tensor-parallel-size {0}",
                    mpi::world_size(), world_size(args.parallel)));
  }
  if (const std::string device = normalized_name(args.device.device); device != "auto" && device != "cpu") {
    throw ConfigError(fmt::format("--device is {}, but ranks run on CPUs; one process can use several GPUs",
                                  quote(args.device.device)));
  }
  return {graphs, precision_of(args), compute_threads(args.device), SLUICE_VERSION,
          args.parallel.distributed_timeout_seconds};
}

ChosenBackend choose_backend(const EngineArgs& args, const std::vector<const Graph*>& graphs,
                             int max_model_len, int min_step_tokens) {
  const auto profiled = [&](std::unique_ptr<Backend> backend) {
    ChosenBackend chosen{.options = engine_options(args, *backend, max_model_len, min_step_tokens)};
    // Those of a model that caches nothing, so all but the sizes of the cache's pools.
    const Limits step_limits = engine::plan_limits({}, chosen.options, 0);
    for (const Graph* graph : graphs) chosen.profiles.push_back(backend->profile(*graph, step_limits));
    for (MemoryProfile& profile : chosen.profiles) {
      std::ranges::for_each(profile.notes, log::info);
      // Data-parallel engines have equal shares of what there was before the earlier ones were loaded.
      const size_t earlier = profile.devices.empty() ? args.device.cpu_rank * profile.weight_bytes : 0;
      profile.available_bytes =
          std::min(profile.available_bytes, (profile.available_bytes + earlier) / args.device.cpu_ranks);
    }
    chosen.backend = std::move(backend);
    return chosen;
  };

  if (mpi::world_size() > 1) {
    if (mpi::world_rank() != 0) throw ConfigError("only `sluice serve` runs under mpirun");
    return profiled(std::make_unique<mpi::TensorParallelGroup>(tensor_parallel_config(args, graphs)));
  }
  const std::vector<cuda::DeviceInfo> gpus = choose_cuda_devices(args);
  const std::vector<ggml::DeviceInfo> devices = choose_devices(args);
  if (const size_t count = gpus.size() + devices.size();
      world_size(args.parallel) > std::max<int>(1, count)) {
    log::warning(fmt::format("the parallel sizes ask for {} devices, but the model runs on {}",
                             world_size(args.parallel), count == 0 ? "the CPU" : std::to_string(count)));
  }
  try {
    if (!gpus.empty())
      return profiled(cuda::make_backend(precision_of(args), compute_threads(args.device), gpus));
    if (!devices.empty())
      return profiled(make_ggml_backend(precision_of(args), compute_threads(args.device), devices));
  } catch (const Unsupported& unsupported) {
    fall_back(args, unsupported);
  }
  return profiled(cpu_backend(args.device, precision_of(args)));
}

}  // namespace sluice::llm
