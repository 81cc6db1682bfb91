#include "llm/loading/backend_choice.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "backends/backends.h"
#include "backends/cuda/backend.h"
#include "base/available_memory.h"
#include "base/log.h"
#include "engine/engine.h"
#include "llm/loading/compute_threads.h"
#include "llm/loading/devices.h"
#include "llm/loading/memory_plan.h"
#include "llm/loading/parallel_layout.h"
#include "models/vision.h"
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
  options.async_scheduling = args.scheduler.async_scheduling;
  options.enable_prefix_caching = args.cache.enable_prefix_caching;
  return options;
}

mpi::TensorParallelConfig tensor_parallel_config(const EngineArgs& args,
                                                 const std::vector<const Graph*>& graphs) {
  const std::vector<cuda::DeviceInfo> gpus = process_gpus(args);
  return {graphs,
          precision_of(args),
          compute_threads(args.device),
          SLUICE_VERSION,
          args.parallel.distributed_timeout_seconds,
          gpus,
          parallelism_of(args, gpus.size())};
}

namespace {

using Profiled = std::function<ChosenBackend(std::unique_ptr<Backend>)>;

bool has_experts(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [](const Node& node) { return std::holds_alternative<op::Experts>(node.op); });
}

// A MoE that does not fit leaves experts to the CPU. Unless --max-model-len is given, that starts only when
// the context would be too short to be of use, since it costs speed.
ChosenBackend on_gpus(const EngineArgs& args, const std::vector<cuda::DeviceInfo>& gpus, bool may_offload,
                      const models::Vision* vision, const Profiled& profiled) {
  constexpr int kLeastContext = 4096;
  constexpr int kContextWhenOffloading = 32768;
  const auto backend_for = [&](const cuda::Parallelism& parallelism) {
    return cuda::make_backend(precision_of(args), compute_threads(args.device), gpus, parallelism);
  };
  cuda::Parallelism parallelism = parallelism_of(args, gpus.size());
  ChosenBackend chosen = profiled(backend_for(parallelism));
  if (!may_offload) return chosen;

  const size_t encoder_bytes =
      vision == nullptr
          ? 0
          : image_encoder_bytes(*single_device_backend(args, {.float32 = precision_of(args).float32},
                                                       {&vision->encoder, &vision->merger}),
                                *vision);
  const auto shortfall = [&](int context) {
    std::vector<MemoryProfile> profiles = chosen.profiles;
    profiles.front().devices.front().taken_bytes += encoder_bytes;
    engine::Options options = chosen.options;
    options.max_model_len = args.model.max_model_len.value_or(std::min(options.max_model_len, context));
    return device_shortfall(profiles, args.cache, options);
  };
  if (shortfall(kLeastContext) == 0) return chosen;
  // Offloading changes the activations too, so it may take a second round.
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds; ++round) {
    const size_t lacking = shortfall(kContextWhenOffloading);
    if (lacking == 0) break;
    parallelism.offload_bytes += lacking << round;
    chosen = profiled(backend_for(parallelism));
  }
  chosen.profiles.front().notes.push_back(
      fmt::format("the model does not fit, so up to {} of each GPU's experts are offloaded; --cpu-offload-gb "
                  "sets another amount",
                  bytes_text(parallelism.offload_bytes)));
  return chosen;
}

ChosenBackend first_suitable_backend(const EngineArgs& args, const std::vector<const Graph*>& graphs,
                                     const models::Vision* vision, const Profiled& profiled) {
  if (mpi::world_size() > 1) {
    if (mpi::world_rank() != 0) throw ConfigError("only `sluice serve` runs under mpirun");
    const mpi::TensorParallelConfig config = tensor_parallel_config(args, graphs);
    return profiled(config.gpus.empty() ? std::make_unique<mpi::TensorParallelGroup>(config)
                                        : mpi::make_gpu_group(config));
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
      return on_gpus(args, gpus, !args.device.cpu_offload_gb && has_experts(*graphs.front()), vision,
                     profiled);
    if (!devices.empty())
      return profiled(make_ggml_backend(precision_of(args), compute_threads(args.device), devices));
  } catch (const Unsupported& unsupported) {
    fall_back(args, unsupported);
  }
  return profiled(cpu_backend(args.device, precision_of(args)));
}

}  // namespace

ChosenBackend choose_backend(const EngineArgs& args, const std::vector<const Graph*>& graphs,
                             int max_model_len, int min_step_tokens, const models::Vision* vision) {
  const auto profiled = [&](std::unique_ptr<Backend> backend) {
    ChosenBackend chosen{.options = engine_options(args, *backend, max_model_len, min_step_tokens)};
    // Those of a model that caches nothing, so all but the sizes of the cache's pools.
    const Limits step_limits = engine::plan_limits({}, chosen.options, 0);
    for (const Graph* graph : graphs) chosen.profiles.push_back(backend->profile(*graph, step_limits));
    chosen.backend = std::move(backend);
    return chosen;
  };
  ChosenBackend chosen = first_suitable_backend(args, graphs, vision, profiled);
  for (MemoryProfile& profile : chosen.profiles) {
    std::ranges::for_each(profile.notes, log::info);
    // Data-parallel engines have equal shares of what there was before the earlier ones were loaded.
    const size_t earlier =
        args.device.cpu_rank * (profile.devices.empty() ? profile.weight_bytes : profile.offloaded_bytes);
    profile.available_bytes =
        std::min(profile.available_bytes, (profile.available_bytes + earlier) / args.device.cpu_ranks);
  }
  if (args.device.cpu_offload_gb > 0 && chosen.profiles.front().offloaded_bytes == 0)
    log::warning("--cpu-offload-gb has no effect: it moves only a MoE's experts, and only from NVIDIA GPUs");
  if (args.parallel.enable_expert_parallel &&
      (world_size(args.parallel) == 1 || !has_experts(*graphs.front())))
    log::warning("--enable-expert-parallel has no effect without a MoE and a --tensor-parallel-size above 1");
  return chosen;
}

}  // namespace sluice::llm
