#include "llm/loading/memory_budget.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/available_memory.h"

namespace sluice::llm {
namespace {

constexpr std::string_view kHost = "CPU";
// For a GPU's kernels and graphs, which no plan counts.
constexpr size_t kDriverBytes = size_t{768} << 20;

size_t less(size_t bytes, size_t taken) { return bytes - std::min(bytes, taken); }

}  // namespace

size_t MemoryBudget::Model::bytes_on(const std::string& device, size_t cache_bytes) const {
  const auto found = std::ranges::find(devices, device, &DevicePlan::name);
  if (found == devices.end()) return 0;
  return found->loaded() + found->activations +
         static_cast<size_t>(found->cache_fraction * static_cast<double>(cache_bytes));
}

void MemoryBudget::add(size_t model, const ModelPlan& plan, bool pinned) {
  for (const DevicePlan& device : plan.devices) {
    const size_t limit = given_.value_or(device.available / 10 * 9);
    limits_.emplace(device.name,
                    device.name == kHost ? limit : std::min(limit, less(device.available, kDriverBytes)));
  }
  models_[model] = {plan.devices, plan.least_cache_bytes, plan.whole_cache_bytes, pinned};
}

size_t MemoryBudget::spare_beside_all(const std::string& device) const {
  size_t spare = limits_.at(device);
  for (const auto& [index, model] : models_) spare = less(spare, model.bytes_on(device));
  return spare;
}

// A pinned model must also leave room for the largest of those that come and go.
size_t MemoryBudget::spare_beside_pinned(const Model& model, const std::string& device) const {
  size_t spare = limits_.at(device);
  size_t largest = 0;
  for (const auto& [index, other] : models_) {
    if (other.pinned || &other == &model) {
      spare = less(spare, other.bytes_on(device));
    } else if (model.pinned) {
      largest = std::max(largest, other.bytes_on(device));
    }
  }
  return less(spare, largest);
}

// `shares` has what each growing cache may add on a device where all models fit at once.
size_t MemoryBudget::grown_cache(const Model& model, const std::map<std::string, size_t>& shares) const {
  size_t cache = SIZE_MAX;
  for (const DevicePlan& device : model.devices) {
    if (device.cache_fraction == 0) continue;
    const auto with = [&](size_t spare) {
      return model.least_cache + static_cast<size_t>(static_cast<double>(spare) / device.cache_fraction);
    };
    const auto share = shares.find(device.name);
    size_t most = share != shares.end()
                      ? with(share->second)
                      : std::min(model.whole_cache, with(spare_beside_pinned(model, device.name) / 2));
    // As with one model, finished prefixes should not fill a machine that has other work to do.
    if (!given_ && device.name == kHost) most = std::min(most, std::max(model.whole_cache, most / 2));
    cache = std::min(cache, most);
  }
  return cache == SIZE_MAX ? model.least_cache : cache;
}

void MemoryBudget::size_caches() {
  std::map<std::string, size_t> shares;
  for (const auto& limit : limits_) {
    const std::string& device = limit.first;
    const auto growing = std::ranges::count_if(models_, [&](const auto& entry) {
      const Model& model = entry.second;
      return !model.cache && model.grows() &&
             model.bytes_on(device, model.whole_cache) > model.bytes_on(device, 0);
    });
    if (const size_t spare = spare_beside_all(device); spare > 0 && growing > 0)
      shares[device] = spare / growing;
  }
  for (const bool pinned : {true, false}) {
    for (auto& [index, model] : models_) {
      if (!model.cache && model.pinned == pinned)
        model.cache = model.grows() ? grown_cache(model, shares) : model.least_cache;
    }
  }
}

size_t MemoryBudget::peak_bytes(size_t model) const {
  size_t bytes = 0;
  for (const auto& [device, limit] : limits_) bytes += models_.at(model).bytes_on(device);
  return bytes;
}

std::vector<std::string> MemoryBudget::exceeded(std::span<const size_t> models) const {
  std::vector<std::string> devices;
  for (const auto& [device, limit] : limits_) {
    size_t bytes = 0;
    for (const size_t model : models) bytes += models_.at(model).bytes_on(device);
    if (bytes > limit) devices.push_back(device);
  }
  return devices;
}

bool MemoryBudget::uses(size_t model, const std::string& device) const {
  return models_.at(model).bytes_on(device) > 0;
}

std::string MemoryBudget::shortage(size_t model) const {
  const Model& own = models_.at(model);
  for (const auto& [device, limit] : limits_) {
    size_t pinned = 0;
    for (const auto& [index, other] : models_) {
      // Of pinned models that do not fit together, the first in the file wins. One that is too large alone
      // never loads.
      const bool precedes = !own.pinned || index < model;
      const size_t bytes = other.bytes_on(device);
      if (other.pinned && precedes && pinned + bytes <= limit) pinned += bytes;
    }
    if (own.bytes_on(device) <= limit - pinned) continue;
    return fmt::format("it needs {} on {}, and the budget (--models-memory-bytes) is {}{}",
                       bytes_text(own.bytes_on(device)), device, bytes_text(limit),
                       pinned > 0 ? fmt::format(", of which pinned models take {}", bytes_text(pinned)) : "");
  }
  return {};
}

std::string MemoryBudget::summary() const {
  std::vector<std::string> parts;
  parts.reserve(limits_.size());
  for (const auto& [device, limit] : limits_)
    parts.push_back(fmt::format("{} on {}", bytes_text(limit), device));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace sluice::llm
