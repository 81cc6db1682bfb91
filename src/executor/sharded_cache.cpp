#include "executor/sharded_cache.h"

#include <algorithm>

namespace sluice {

CacheLayout joined_layout(std::span<const CacheLayout> parts) {
  const CacheLayout& first = parts.front();
  CacheLayout whole = first;
  for (const CacheLayout& part : parts.subspan(1)) {
    // Ids that do not overlap in the sum may do so in a part that has other proportions.
    whole.can_share &= part.groups == first.groups && part.state_bytes == first.state_bytes;
    whole.state_bytes += part.state_bytes;
    for (size_t group = 0; group < whole.groups.size(); ++group)
      whole.groups[group].block_bytes += part.groups.at(group).block_bytes;
  }
  return whole;
}

// Pools share a buffer only where the parts are equal.
Limits part_limits(Limits whole, int parts) {
  whole.shared_bytes = (whole.shared_bytes + parts - 1) / parts;
  return whole;
}

double cache_fraction(const CacheLayout& part, const CacheLayout& whole) {
  const auto fraction = [](size_t some, size_t all) {
    return static_cast<double>(some) / static_cast<double>(std::max<size_t>(all, 1));
  };
  double most = fraction(part.state_bytes, whole.state_bytes);
  for (size_t group = 0; group < whole.groups.size(); ++group)
    most = std::max(most, fraction(part.groups[group].block_bytes, whole.groups[group].block_bytes));
  return most;
}

}  // namespace sluice
