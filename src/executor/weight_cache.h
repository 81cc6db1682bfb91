// Keeps a backend's packed weights across restarts.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "graph/tensor.h"

namespace sluice {

// It is for one checkpoint's content and one build, so `layout` need only tell their packings apart.
class WeightCache {
 public:
  using Parts = std::vector<std::span<const std::byte>>;

  virtual ~WeightCache() = default;

  // Maps the entry, which is `bytes` long. On a miss it first stores what `pack` returns, end to end. Where
  // that fails, the result has no storage, and `pack` may or may not have been called.
  virtual Tensor load(std::string_view layout, size_t bytes, const std::function<Parts()>& pack) = 0;
};

}  // namespace sluice
