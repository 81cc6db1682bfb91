#include "backends/cpu/cache_store.h"

#include <algorithm>

namespace sluice::cpu {
namespace {

constexpr size_t kSystemPage = 4096;

size_t state_floats(const Node& node) {
  if (const auto* conv = std::get_if<op::CausalConv>(&node.op))
    return size_t{1} * (conv->taps - 1) * node.width;
  if (const auto* delta = std::get_if<op::GatedDelta>(&node.op)) {
    return size_t{1} * delta->value_heads * delta->key_dim * padded_length(delta->value_dim);
  }
  return 0;
}

}  // namespace

int padded_length(int length) { return round_up(length, kMaxLanes); }

CacheStore::CacheStore(const Graph& graph, const Options& options, const Kernels& kernels) {
  const KvFormat format = options.fp8_cache                                ? KvFormat::kE4M3
                          : options.float32 || kernels.to_int16 == nullptr ? KvFormat::kF16
                                                                           : KvFormat::kInt16;
  auto& groups = layout_.groups;
  for (const KvCache& cache : graph.caches()) {
    auto group = std::ranges::find(groups, cache.window, &CacheLayout::KvGroup::window);
    if (group == groups.end()) group = groups.insert(group, {.window = cache.window});
    kv_places_.push_back({cache, format, padded_length(cache.head_dim),
                          static_cast<int>(group - groups.begin()), group->block_bytes});
    group->block_bytes += cache.heads * kv_places_.back().head_bytes();
  }
  if (format == KvFormat::kInt16) {
    // Heads read a fifth faster when they start on the system's pages, so the scales follow all the heads.
    for (KvPlace& place : kv_places_) {
      place.scales_offset = groups[place.group].block_bytes;
      groups[place.group].block_bytes += place.shape.heads * kPageScaleBytes;
    }
    for (CacheLayout::KvGroup& group : groups) group.block_bytes = round_up(group.block_bytes, kSystemPage);
  }
  for (int node = 0; node < std::ssize(graph.nodes()); ++node) {
    if (const size_t floats = state_floats(graph.nodes()[node])) {
      state_offsets_[node] = layout_.state_bytes;
      layout_.state_bytes += round_up(floats * sizeof(float), kCacheLine);
    }
  }
}

void CacheStore::reserve(const Limits& limits) {
  for (size_t group = 0; group < layout_.groups.size(); ++group) {
    pools_.emplace_back(limits.blocks.at(group) * layout_.groups[group].block_bytes);
  }
  slots_ = Memory(limits.state_slots * layout_.state_bytes);
}

}  // namespace sluice::cpu
