#include "backends/ggml/cache_store.h"

#include <algorithm>

#include "backends/ggml/micro_batches.h"
#include "graph/op_info.h"

namespace sluice::ggml {

CacheStore::CacheStore(const Graph& graph, const Placement& placement, const Limits& limits, bool int8)
    : placement_(placement), zero_slot_(limits.state_slots), views_(new_context(2)) {
  for (size_t device = 0; device < placement.devices.size(); ++device)
    contexts_.push_back(new_context(2 * graph.caches().size() + graph.nodes().size()));

  auto& groups = layout_.groups;
  for (size_t index = 0; index < graph.caches().size(); ++index) {
    const KvCache& cache = graph.caches()[index];
    const auto pool = static_cast<int>(
        std::ranges::find(groups, cache.window, &CacheLayout::KvGroup::window) - groups.begin());
    if (pool == std::ssize(groups)) {
      groups.push_back({.window = cache.window});
      const int blocks = pool < std::ssize(limits.blocks) ? limits.blocks[pool] : 1;
      pool_blocks_.push_back((blocks + kBlockMultiple - 1) / kBlockMultiple * kBlockMultiple);
    }
    const bool is_int8 = int8 && cache.head_dim % ggml_blck_size(GGML_TYPE_Q8_0) == 0;
    const auto add = [&] {
      return add_part(pool, placement.of_cache[index], is_int8 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16,
                      cache.heads * cache.head_dim, kBlockTokens, pool_blocks_[pool]);
    };
    kv_.push_back({pool, add(), add()});
    groups[pool].block_bytes = block_bytes(pool);
  }

  parts_.resize(state_pool() + 1);
  for (int index = 0; index < std::ssize(graph.nodes()); ++index) {
    const OpInfo about = info(graph.nodes()[index].op);
    if (!about.has_state_slot()) continue;
    const auto rows = static_cast<int>(about.state == OpInfo::State::kConv ? about.state_rows : 1);
    states_[index] = add_part(state_pool(), placement.of_node[index], GGML_TYPE_F32,
                              about.state_rows * about.state_width / rows, rows, zero_slot_ + 1);
  }
  layout_.state_bytes = block_bytes(state_pool());
}

ggml_tensor* CacheStore::add_part(int pool, int device, ggml_type type, int64_t width, int rows, int count) {
  ggml_tensor* tensor = ggml_new_tensor_4d(context(device), type, width, int64_t{rows} * count, 1, 1);
  parts_.resize(std::max<size_t>(parts_.size(), pool + 1));
  parts_[pool].push_back({tensor, rows, device});
  return tensor;
}

size_t CacheStore::block_bytes(int pool) const {
  size_t bytes = 0;
  for (const Part& part : parts_[pool]) bytes += part.bytes();
  return bytes;
}

double CacheStore::largest_fraction(int device) const {
  double largest = 0;
  for (int pool = 0; pool <= state_pool(); ++pool) {
    double here = 0;
    for (const Part& part : parts_[pool]) here += part.device == device ? part.bytes() : 0;
    if (here > 0) largest = std::max(largest, here / block_bytes(pool));
  }
  return largest;
}

void CacheStore::allocate() {
  for (size_t device = 0; device < contexts_.size(); ++device) {
    const auto& buffer = buffers_.emplace_back(
        ggml::allocate(contexts_[device].get(), placement_.devices[device], "the KV cache"));
    // A masked cell is still multiplied, by zero, so it must hold a number.
    if (buffer) ggml_backend_buffer_clear(buffer.get(), 0);
  }
}

void CacheStore::read(int pool, int id, std::span<std::byte> out) const {
  for (const Part& part : parts_[pool]) {
    ggml_backend_tensor_get(part.tensor, out.data(), id * part.bytes(), part.bytes());
    out = out.subspan(part.bytes());
  }
}

void CacheStore::write(int pool, int id, std::span<const std::byte> in) {
  for (const Part& part : parts_[pool]) {
    ggml_backend_tensor_set(part.tensor, in.data(), id * part.bytes(), part.bytes());
    in = in.subspan(part.bytes());
  }
}

void CacheStore::copy(int pool, int from, int to) {
  for (const Part& part : parts_[pool]) {
    ggml_reset(views_.get());
    const auto view = [&](int id) {
      ggml_tensor* block =
          ggml_view_1d(views_.get(), part.tensor, part.tensor->ne[0] * part.rows, id * part.bytes());
      ggml_backend_view_init(block);
      return block;
    };
    if (from != to) ggml_backend_tensor_copy(view(from), view(to));
  }
}

}  // namespace sluice::ggml
