#include "executor/model_runner.h"

#include <algorithm>

namespace sluice {

Limits draft_head_limits(Limits target) {
  constexpr int kMaxRows = 64;
  target.max_batch_tokens = target.max_logit_rows = target.max_sequences =
      std::min(target.max_sequences, kMaxRows);
  return target;
}

CachePlacement place_pools(const CacheLayout& layout, const Limits& limits) {
  if (limits.shared_bytes > 0) return {std::vector<size_t>(layout.groups.size() + 1), limits.shared_bytes};
  constexpr size_t kAlignment = 4096;
  CachePlacement placement;
  const auto append = [&](size_t bytes) {
    placement.offsets.push_back(placement.bytes);
    placement.bytes += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  };
  for (size_t group = 0; group < layout.groups.size(); ++group)
    append(limits.blocks.at(group) * layout.groups[group].block_bytes);
  append(limits.state_slots * layout.state_bytes);
  return placement;
}

}  // namespace sluice
