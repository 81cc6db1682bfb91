// Divides one memory budget among the models of a server, and says which of them fit together.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llm/loading/model_plan.h"

namespace sluice::llm {

// Models go by their index. One counts with its peak: weights, tokenizer, activations and a full KV cache.
// For one thread at a time.
class MemoryBudget {
 public:
  // `bytes` holds for each device. Unset, it is most of what the first plan to name the device found free.
  explicit MemoryBudget(std::optional<size_t> bytes) : given_(bytes) {}

  void add(size_t model, const ModelPlan& plan, bool pinned);
  bool knows(size_t model) const { return models_.contains(model); }
  // Sizes the KV caches of the models that were added since the last call. If all models fit at once, they
  // share what is left. Otherwise each gets at most its whole context, and leaves room for others.
  void size_caches();

  // The rest take known models, whose caches are sized.
  size_t cache_bytes(size_t model) const { return *models_.at(model).cache; }
  size_t peak_bytes(size_t model) const;
  // The devices whose budget these models exceed together.
  std::vector<std::string> exceeded(std::span<const size_t> models) const;
  bool uses(size_t model, const std::string& device) const;
  // Why the model cannot fit beside the pinned ones. Empty if it can.
  std::string shortage(size_t model) const;
  // For the log: "1.5 GiB on CPU".
  std::string summary() const;

 private:
  struct Model {
    std::vector<DevicePlan> devices;
    size_t least_cache = 0;
    size_t whole_cache = 0;
    bool pinned = false;
    std::optional<size_t> cache;

    bool grows() const { return whole_cache > 0; }
    size_t bytes_on(const std::string& device, size_t cache_bytes) const;
    size_t bytes_on(const std::string& device) const { return bytes_on(device, cache.value_or(least_cache)); }
  };

  size_t spare_beside_all(const std::string& device) const;
  size_t spare_beside_pinned(const Model& model, const std::string& device) const;
  size_t grown_cache(const Model& model, const std::map<std::string, size_t>& shares) const;

  std::optional<size_t> given_;
  std::map<std::string, size_t> limits_;
  std::map<size_t, Model> models_;
};

}  // namespace sluice::llm
