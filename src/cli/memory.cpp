#include "cli/memory.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "engine/engine.h"

namespace sluice::cli {
namespace {

constexpr size_t kWorkingBytes = size_t{256} << 20;  // activations, the tokenizer, requests in flight
constexpr size_t kDriverBytes = size_t{256}
                                << 20;  // a device's kernels, and the scratch memory that they take
constexpr double kHighestShare = 0.9;

// The number after `key` in a file of words, or with no key its first word.
std::optional<size_t> read_number(const std::filesystem::path& file, std::string_view key = {}) {
  std::ifstream stream(file);
  for (std::string word; !key.empty() && stream >> word && word != key;) {
  }
  size_t number = 0;
  return stream >> number ? std::optional(number) : std::nullopt;
}

// A cgroup's page cache can be dropped, so only its anonymous memory counts as used.
size_t cgroup_room(const std::filesystem::path& folder, const char* limit_file, std::string_view used_key) {
  const std::optional<size_t> limit = read_number(folder / limit_file);
  return limit ? *limit - std::min(*limit, read_number(folder / "memory.stat", used_key).value_or(0))
               : SIZE_MAX;
}

size_t block_bytes(const CacheLayout& layout) {
  size_t bytes = 0;
  for (const CacheLayout::KvGroup& group : layout.groups) bytes += group.block_bytes;
  return bytes;
}

size_t block_bytes(const std::vector<CacheLayout>& layouts) {
  size_t bytes = 0;
  for (const CacheLayout& layout : layouts) bytes += block_bytes(layout);
  return bytes;
}

// A model and its draft model share the cache in proportion to what a token costs each.
MemoryPlan plan(const std::vector<CacheLayout>& layouts, const engine::Options& options, size_t cache_bytes) {
  MemoryPlan result{options.max_model_len, cache_bytes};
  for (const CacheLayout& layout : layouts) {
    const size_t share =
        layouts.size() == 1 ? cache_bytes : cache_bytes / block_bytes(layouts) * block_bytes(layout);
    result.limits.push_back(engine::plan_limits(layout, options, share));
  }
  return result;
}

bool fits(const std::vector<CacheLayout>& layouts, const engine::Options& options, size_t cache_bytes) {
  try {
    plan(layouts, options, cache_bytes);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// As in vLLM, the utilization is a share of all of a device's memory. The fullest device sets the bound.
size_t device_cache_budget(const MemoryRequest& request) {
  const std::optional<size_t> asked =
      request.pages ? *request.pages * block_bytes(request.layouts) : request.cache_bytes;
  const double share = asked ? 1 : request.utilization.value_or(kHighestShare);
  size_t budget = asked.value_or(SIZE_MAX);
  for (const DeviceMemory& device : request.devices) {
    const size_t allowed = std::min(static_cast<size_t>(share * device.total_bytes),
                                    device.free_bytes - std::min(device.free_bytes, kDriverBytes));
    const size_t needed = device.taken_bytes + static_cast<size_t>(device.cache_fraction * asked.value_or(0));
    if (allowed <= needed) {
      throw std::runtime_error(
          fmt::format("too little memory on {}: the model needs {}, and {} is available{}; free some, or use "
                      "--quantization int4, more devices, or a smaller {}",
                      device.name, bytes_text(needed), bytes_text(allowed),
                      asked ? "" : " under --gpu-memory-utilization", asked ? "cache" : "--max-model-len"));
    }
    if (!asked && device.cache_fraction > 0)
      budget = std::min(budget, static_cast<size_t>((allowed - needed) / device.cache_fraction));
  }
  return budget;
}

size_t cache_budget(const MemoryRequest& request, const engine::Options& options) {
  if (!request.devices.empty()) return device_cache_budget(request);
  const size_t taken = request.weight_bytes + kWorkingBytes;
  const bool sized = request.pages || request.cache_bytes;
  const double share = sized ? 1 : request.utilization.value_or(kHighestShare);
  const auto allowed = static_cast<size_t>(share * static_cast<double>(request.available));
  if (allowed <= taken) {
    throw std::runtime_error(
        fmt::format("too little memory: the model needs {}, and {} is available{}; free some, or use "
                    "--quantization int4 or a smaller model",
                    bytes_text(taken), bytes_text(allowed),
                    request.utilization ? " under --gpu-memory-utilization" : ""));
  }
  if (request.pages) return *request.pages * block_bytes(request.layouts);
  if (request.cache_bytes) return *request.cache_bytes;
  // Finished prefixes stay cached until the pool is full, and the machine has other work to do.
  const size_t half = (request.available - taken) / 2;
  return !request.utilization && half < allowed - taken && fits(request.layouts, options, half)
             ? half
             : allowed - taken;
}

}  // namespace

MemoryPlan plan_memory(const MemoryRequest& request, engine::Options options) {
  const size_t budget = cache_budget(request, options);
  if (request.may_shorten && !fits(request.layouts, options, budget)) {
    int fitting = std::min(kBlockTokens, options.max_model_len);
    for (int too_long = options.max_model_len; too_long - fitting > 1;) {
      options.max_model_len = std::midpoint(fitting, too_long);
      (fits(request.layouts, options, budget) ? fitting : too_long) = options.max_model_len;
    }
    options.max_model_len = fitting;
  }
  return plan(request.layouts, options, budget);
}

size_t available_memory() {
  size_t available = read_number("/proc/meminfo", "MemAvailable:").value_or(SIZE_MAX / 1024) * 1024;
  const std::filesystem::path root = "/sys/fs/cgroup";
  available = std::min(available, cgroup_room(root / "memory", "memory.limit_in_bytes", "total_rss"));
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
      available = std::min(available, cgroup_room(root / group, "memory.max", "anon"));
      if (group.empty()) break;
    }
  }
  return available;
}

std::string bytes_text(size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes)
                          : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

}  // namespace sluice::cli
