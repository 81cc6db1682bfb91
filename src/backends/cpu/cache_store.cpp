#include "backends/cpu/cache_store.h"

#include <algorithm>
#include "graph/op_info.h"

namespace sluice::cpu {
namespace {

constexpr size_t kSystemPage = 4096;

// The rows of a recurrent state are padded to whole vectors.
size_t state_floats(const Node& node) {
  const OpInfo about = info(node.op);
  const auto width = static_cast<int>(about.state_width);
  return about.state_rows * (about.state == OpInfo::State::kRecurrent ? padded_length(width) : width);
}

std::vector<bool> gathered_caches(const Graph& graph) {
  std::vector<bool> gathered;
  for (const KvCache& cache : graph.caches())
    gathered.push_back(cache.values != KvCache::Values::kSeparate || cache.compress_ratio > 1);
  for (const Node& node : graph.nodes()) {
    if (const auto* sparse = std::get_if<op::SparseAttention>(&node.op))
      gathered[sparse->attention.cache] = gathered[sparse->window_cache.value_or(sparse->attention.cache)] =
          true;
  }
  return gathered;
}

KvFormat kv_format(const Precision& precision, const Kernels& kernels, bool is_gathered) {
  const bool has_integers = kernels.to_int16 != nullptr;
  if (precision.fp8_cache)
    return precision.prefer_int8_cache && has_integers && !is_gathered ? KvFormat::kInt8 : KvFormat::kE4M3;
  // Rounding to f16 can change an indexer's choice, and these caches are small.
  if (precision.float32) return is_gathered ? KvFormat::kF32 : KvFormat::kF16;
  return has_integers ? KvFormat::kInt16 : KvFormat::kF16;
}

}  // namespace

int padded_length(int length) { return round_up(length, kMaxLanes); }

CacheStore::CacheStore(const Graph& graph, const Precision& precision, const Kernels& kernels) {
  const std::vector<bool> gathered = gathered_caches(graph);
  auto& groups = layout_.groups;
  for (const KvCache& cache : graph.caches()) {
    auto group = std::ranges::find(groups, cache.window, &CacheLayout::KvGroup::window);
    if (group == groups.end()) group = groups.insert(group, {.window = cache.window});
    const bool is_gathered = gathered[kv_layouts_.size()];
    kv_layouts_.push_back({cache, kv_format(precision, kernels, is_gathered), padded_length(cache.head_dim),
                           padded_length(cache.value_dim), is_gathered,
                           static_cast<int>(group - groups.begin()), group->block_bytes});
    group->block_bytes += cache.heads * kv_layouts_.back().head_bytes();
  }
  if (std::ranges::any_of(kv_layouts_, &KvLayerLayout::is_integer)) {
    // Heads read a fifth faster when they start on the system's pages, so the scales follow all the heads.
    for (KvLayerLayout& layer : kv_layouts_) {
      if (layer.is_gathered) continue;
      layer.scales_offset = groups[layer.group].block_bytes;
      groups[layer.group].block_bytes += layer.shape.heads * kBlockScaleBytes;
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

void CacheStore::reserve(const Limits& limits, std::span<const ThreadPool::Node> nodes) {
  const CachePlacement placement = place_pools(layout_, limits);
  offsets_ = placement.offsets;
  memory_ = Memory(placement.bytes, nodes);
}

}  // namespace sluice::cpu
