#include "llm/loading/memory_plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "base/available_memory.h"
#include "engine/engine.h"
#include "llm/loading/backend_choice.h"
#include "llm/stateless_model.h"
#include "models/vision.h"

namespace sluice::llm {
namespace {

using Profiles = std::vector<MemoryProfile>;

// The tokenizer, and requests in flight.
constexpr size_t kProcessBytes = size_t{256} << 20;
// A device's kernels and graphs, which are loaded after the cache has been sized.
constexpr size_t kDriverBytes = size_t{512} << 20;
constexpr double kDefaultUtilization = 0.9;

size_t block_bytes(const CacheLayout& layout) {
  size_t bytes = 0;
  for (const CacheLayout::KvGroup& group : layout.groups) bytes += group.block_bytes;
  return bytes;
}

size_t block_bytes(const Profiles& profiles) {
  size_t bytes = 0;
  for (const MemoryProfile& profile : profiles) bytes += block_bytes(profile.layout);
  return bytes;
}

// What the models need together. Its layout means nothing.
MemoryProfile total_of(const Profiles& profiles) {
  MemoryProfile total = profiles.front();
  for (const MemoryProfile& profile : std::span(profiles).subspan(1)) {
    total.weight_bytes += profile.weight_bytes;
    total.working_bytes += profile.working_bytes;
    total.offloaded_bytes += profile.offloaded_bytes;
    total.available_bytes = std::min(total.available_bytes, profile.available_bytes);
    for (size_t index = 0; index < total.devices.size(); ++index) {
      DeviceMemory& device = total.devices[index];
      device.taken_bytes += profile.devices[index].taken_bytes;
      device.cache_fraction = std::max(device.cache_fraction, profile.devices[index].cache_fraction);
    }
  }
  return total;
}

// A model and its draft model share the cache in proportion to what the longest sequence costs each.
std::vector<Limits> plan_limits(const Profiles& profiles, const engine::Options& options,
                                size_t cache_bytes) {
  const size_t least = min_cache_bytes(profiles, options);
  const long double scale = static_cast<long double>(cache_bytes) / std::max<size_t>(least, 1);
  std::vector<Limits> limits;
  for (const MemoryProfile& profile : profiles) {
    const auto share = static_cast<size_t>(scale * engine::min_cache_bytes(profile.layout, options));
    limits.push_back(
        engine::plan_limits(profile.layout, options, profiles.size() == 1 ? cache_bytes : share));
  }
  return limits;
}

bool fits(const Profiles& profiles, const engine::Options& options, size_t cache_bytes) {
  try {
    plan_limits(profiles, options, cache_bytes);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

std::optional<size_t> requested_bytes(const Profiles& profiles, const CacheConfig& config) {
  if (config.num_gpu_blocks_override) return *config.num_gpu_blocks_override * block_bytes(profiles);
  return config.kv_cache_memory_bytes;
}

// As in vLLM, the utilization is a share of all of a device's memory.
size_t allowed_bytes(const DeviceMemory& device, const CacheConfig& config, bool has_requested_size) {
  const double share = has_requested_size ? 1 : config.gpu_memory_utilization.value_or(kDefaultUtilization);
  return std::min(static_cast<size_t>(share * device.total_bytes),
                  device.free_bytes - std::min(device.free_bytes, kDriverBytes));
}

void check_offloaded_weights(const MemoryProfile& total) {
  const size_t needed = total.offloaded_bytes + total.working_bytes + kProcessBytes;
  if (total.offloaded_bytes == 0 || needed <= total.available_bytes) return;
  throw std::runtime_error(
      fmt::format("too little memory: the experts on the CPU need {}, and {} is available; free some, or use "
                  "more GPUs or a "
                  "smaller quantization of the model",
                  bytes_text(needed), bytes_text(total.available_bytes)));
}

// The fullest device sets the bound.
size_t device_cache_budget(const Profiles& profiles, const CacheConfig& config) {
  const std::optional<size_t> requested = requested_bytes(profiles, config);
  size_t budget = requested.value_or(SIZE_MAX);
  for (const DeviceMemory& device : total_of(profiles).devices) {
    const size_t allowed = allowed_bytes(device, config, requested.has_value());
    const size_t needed =
        device.taken_bytes + static_cast<size_t>(device.cache_fraction * requested.value_or(0));
    if (allowed <= needed) {
      throw std::runtime_error(fmt::format(
          "too little memory on {}: the model needs {}, and {} is available{}; free some, or use "
          "--quantization int4, more devices, or a smaller {}",
          device.name, bytes_text(needed), bytes_text(allowed),
          requested ? "" : " under --gpu-memory-utilization", requested ? "cache" : "--max-model-len"));
    }
    if (!requested && device.cache_fraction > 0)
      budget = std::min(budget, static_cast<size_t>((allowed - needed) / device.cache_fraction));
  }
  return budget;
}

// Also sets the plan's `encoder_bytes`.
size_t host_cache_budget(const Profiles& profiles, const CacheConfig& config, const engine::Options& options,
                         size_t encoder_bytes, MemoryPlan& plan) {
  const MemoryProfile total = total_of(profiles);
  const std::optional<size_t> requested = requested_bytes(profiles, config);
  const std::optional<double> utilization = config.gpu_memory_utilization;
  size_t taken = plan.weight_bytes + plan.working_bytes;
  const double share = requested ? 1 : utilization.value_or(kDefaultUtilization);
  const auto allowed = static_cast<size_t>(share * static_cast<double>(total.available_bytes));
  if (allowed <= taken) {
    throw std::runtime_error(fmt::format(
        "too little memory: the model needs {}, and {} is available{}; free some, or use "
        "--quantization int4 or a smaller model",
        bytes_text(taken), bytes_text(allowed), utilization ? " under --gpu-memory-utilization" : ""));
  }
  // Few images are the largest, and text must not go without a cache for their sake.
  const size_t spare = allowed - taken;
  plan.encoder_bytes = std::min(encoder_bytes, requested ? spare - std::min(spare, *requested) : spare / 2);
  if (plan.encoder_bytes < encoder_bytes) {
    plan.warnings.push_back(fmt::format(
        "the image encoder needs {} for the largest image, and {} is left for it; lower the image size with "
        "--mm-processor-kwargs, or use --language-model-only",
        bytes_text(encoder_bytes), bytes_text(plan.encoder_bytes)));
  }
  if (requested) return *requested;
  taken += plan.encoder_bytes;
  // Finished prefixes stay cached until the pool is full, and the machine has other work to do.
  const size_t half = (total.available_bytes - taken) / 2;
  return !utilization && half < allowed - taken && fits(profiles, options, half) ? half : allowed - taken;
}

}  // namespace

size_t image_encoder_bytes(const Backend& backend, const models::Vision& vision) {
  return StatelessModel::bytes(backend, vision.encoder, vision.max_tokens * vision.merge * vision.merge) +
         StatelessModel::bytes(backend, vision.merger, vision.max_tokens);
}

size_t image_encoder_bytes(const EngineArgs& args, const models::Model& model) {
  if (!model.vision) return 0;
  return image_encoder_bytes(*cpu_backend(args.device, {.float32 = precision_of(args).float32}),
                             *model.vision);
}

size_t min_cache_bytes(const Profiles& profiles, const engine::Options& options) {
  size_t bytes = 0;
  for (const MemoryProfile& profile : profiles) bytes += engine::min_cache_bytes(profile.layout, options);
  return bytes;
}

size_t device_shortfall(const Profiles& profiles, const CacheConfig& config, const engine::Options& options) {
  // For the rounding of the devices' fractions.
  constexpr size_t kMarginBytes = 4096;
  const std::optional<size_t> requested = requested_bytes(profiles, config);
  const size_t least = min_cache_bytes(profiles, options);
  size_t most = 0;
  for (const DeviceMemory& device : total_of(profiles).devices) {
    const size_t needed = device.taken_bytes +
                          static_cast<size_t>(device.cache_fraction * requested.value_or(least)) +
                          kMarginBytes;
    most = std::max(most, needed - std::min(needed, allowed_bytes(device, config, requested.has_value())));
  }
  return most;
}

MemoryPlan plan_memory(const Profiles& profiles, const CacheConfig& config, engine::Options options,
                       bool auto_fit, size_t encoder_bytes) {
  const MemoryProfile total = total_of(profiles);
  MemoryPlan plan{.weight_bytes = total.weight_bytes, .working_bytes = total.working_bytes + kProcessBytes};
  check_offloaded_weights(total);
  const size_t budget = total.devices.empty()
                            ? host_cache_budget(profiles, config, options, encoder_bytes, plan)
                            : device_cache_budget(profiles, config);
  if (auto_fit && !fits(profiles, options, budget)) {
    int fitting = std::min(kBlockTokens, options.max_model_len);
    for (int too_long = options.max_model_len; too_long - fitting > 1;) {
      options.max_model_len = std::midpoint(fitting, too_long);
      (fits(profiles, options, budget) ? fitting : too_long) = options.max_model_len;
    }
    options.max_model_len = fitting;
  }
  plan.max_model_len = options.max_model_len;
  plan.cache_bytes = budget;
  plan.limits = plan_limits(profiles, options, budget);
  return plan;
}

}  // namespace sluice::llm
