#include "backends/cpu/activations.h"

#include <map>
#include <utility>
#include <vector>

namespace sluice::cpu {

const Buffer* Activations::define(RowSpace space, size_t stride, bool in_place) {
  return &lifetimes_.emplace_back(Lifetime{{space, stride}, now_, now_, in_place});
}

const Buffer* Activations::use(const Buffer* buffer) {
  static_cast<const Lifetime*>(buffer)->last_use = now_;
  return buffer;
}

size_t Activations::plan(std::array<int, 2> max_rows) {
  // For each kind of buffer, the latest occupant of each region of memory.
  std::map<std::pair<RowSpace, size_t>, std::vector<const Lifetime*>> occupants;
  size_t bytes = 0;
  for (Lifetime& lifetime : lifetimes_) {
    auto& candidates = occupants[{lifetime.space, lifetime.stride}];
    // What was used last is likeliest to be in the cache.
    const Lifetime** best = nullptr;
    for (const Lifetime*& occupant : candidates) {
      const bool is_over = occupant->last_use < lifetime.first_write + (lifetime.in_place ? 1 : 0);
      if (is_over && (best == nullptr || occupant->last_use > (*best)->last_use)) best = &occupant;
    }
    if (best != nullptr) {
      lifetime.offset = std::exchange(*best, &lifetime)->offset;
    } else {
      lifetime.offset = bytes;
      bytes += padded_stride(lifetime.stride * max_rows[lifetime.space]);
      candidates.push_back(&lifetime);
    }
  }
  return bytes;
}

void Activations::allocate(std::array<int, 2> max_rows) {
  memory_ = Memory(plan(max_rows));
  for (Lifetime& lifetime : lifetimes_) lifetime.data = memory_.data() + lifetime.offset;
}

}  // namespace sluice::cpu
