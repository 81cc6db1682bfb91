#include "backends/cpu/activations.h"

#include <map>
#include <utility>
#include <vector>

namespace sluice::cpu {

const Buffer* Activations::define(RowSpace space, size_t stride, bool in_place) {
  return &lives_.emplace_back(Life{{space, stride}, now_, now_, in_place});
}

const Buffer* Activations::use(const Buffer* buffer) {
  static_cast<const Life*>(buffer)->last_use = now_;
  return buffer;
}

void Activations::allocate(std::array<int, 2> max_rows) {
  // For each kind of buffer, the latest tenant of each piece of memory.
  std::map<std::pair<RowSpace, size_t>, std::vector<const Life*>> tenants;
  size_t bytes = 0;
  for (Life& life : lives_) {
    auto& candidates = tenants[{life.space, life.stride}];
    // What was used last is likeliest to be in the cache.
    const Life** best = nullptr;
    for (const Life*& tenant : candidates) {
      const bool is_over = tenant->last_use < life.first_write + (life.in_place ? 1 : 0);
      if (is_over && (best == nullptr || tenant->last_use > (*best)->last_use)) best = &tenant;
    }
    if (best != nullptr) {
      life.offset = std::exchange(*best, &life)->offset;
    } else {
      life.offset = bytes;
      bytes += padded_stride(life.stride * max_rows[life.space]);
      candidates.push_back(&life);
    }
  }
  memory_ = Memory(bytes);
  for (Life& life : lives_) life.data = memory_.data() + life.offset;
}

}  // namespace sluice::cpu
