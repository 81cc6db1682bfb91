#include "engine/kv_cache/arena.h"

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <utility>

namespace sluice::engine {
namespace {

constexpr int kUp = 1;
constexpr int kDown = -1;

std::vector<int> pool_order(const KvCacheSpec& spec) {
  std::vector<int> order;
  for (int pool = 0; pool < spec.pools(); ++pool) {
    if (spec.block_bytes(pool) > 0) order.push_back(pool);
  }
  std::ranges::sort(order, std::greater(),
                    [&](int pool) { return std::pair(spec.block_bytes(pool), -pool); });
  if (order.size() > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// A floating region loses up to a block to alignment, and needs a hole in order to move.
size_t floating_slack(const KvCacheSpec& spec, const std::vector<int>& order) {
  size_t bytes = 0;
  for (size_t index = 1; index + 1 < order.size(); ++index) bytes += 2 * spec.block_bytes(order[index]);
  return bytes;
}

}  // namespace

Arena::Arena(const KvCacheSpec& spec, ModelRunner& runner)
    : spec_(spec), runner_(runner), is_shared_(runner.limits().shared_bytes > 0), regions_(spec.pools()) {
  const Limits& limits = runner.limits();
  for (int pool = 0; pool < spec.pools(); ++pool) {
    Region& region = regions_[pool];
    region.bytes = static_cast<int64_t>(spec.block_bytes(pool));
    region.limit = pool == spec.state_pool() ? limits.state_slots : limits.blocks[pool];
    capacity_bytes_ += region.limit * region.bytes;
  }
  if (is_shared_) {
    order_ = pool_order(spec);
    const Region& top = regions_[order_.back()];
    capacity_bytes_ = top.limit * top.bytes - floating_slack(spec, order_);
  }
  release_all();
}

size_t Arena::buffer_bytes(const KvCacheSpec& spec, std::span<const int> counts) {
  const std::vector<int> order = pool_order(spec);
  if (order.empty()) return 0;
  const size_t top = spec.block_bytes(order.back());
  return (spec.total_bytes(counts) + floating_slack(spec, order) + top - 1) / top * top;
}

bool Arena::fits(std::span<const int> counts) const {
  if (is_shared_) return spec_.total_bytes(counts) <= capacity_bytes_;
  return std::ranges::equal(counts, regions_, std::less_equal(), {}, &Region::limit);
}

void Arena::place(int pool, int id) {
  Region& region = regions_[pool];
  if (region.holes.empty() && !extend(pool, kUp) && !extend(pool, kDown))
    throw std::logic_error("the KV cache has no address for a block that it has room for");
  if (id >= std::ssize(region.addresses)) region.addresses.resize(id + 1);
  region.addresses[id] = take_hole(pool);
  region.ids[region.addresses[id]] = id;
}

void Arena::release(int pool, int id) {
  Region& region = regions_[pool];
  region.ids.erase(region.addresses[id]);
  region.holes.insert(region.addresses[id]);
}

void Arena::release_all() {
  for (Region& region : regions_) {
    region.first = region.end = 0;
    region.holes.clear();
    region.ids.clear();
  }
  // Spread out, so that nothing moves until memory is short. Each starts at or below the next.
  const auto last = static_cast<int64_t>(order_.size()) - 1;
  for (int64_t index = last, ceiling = INT64_MAX; index > 0; --index) {
    Region& region = regions_[order_[index]];
    region.first = region.end =
        static_cast<int>(std::min(region.limit * index / last, ceiling / region.bytes));
    ceiling = region.first * region.bytes;
  }
}

void Arena::audit(std::span<const int> counts) const {
  for (int pool = 0; pool < spec_.pools(); ++pool) {
    const Region& region = regions_[pool];
    if (std::ssize(region.ids) != counts[pool] ||
        std::ssize(region.ids) + std::ssize(region.holes) != region.end - region.first)
      throw std::logic_error("cache audit: an address is lost, or given twice");
    const int above = neighbour(pool, kUp);
    if (region.first < 0 || region.end > region.limit ||
        (above != kNoId && region.end * region.bytes > regions_[above].first * regions_[above].bytes))
      throw std::logic_error("cache audit: two pools overlap");
  }
}

int Arena::neighbour(int pool, int direction) const {
  const auto place = std::ranges::find(order_, pool);
  if (place == order_.end()) return kNoId;
  const auto index = place - order_.begin() + direction;
  return index >= 0 && index < std::ssize(order_) ? order_[index] : kNoId;
}

// Adds a hole at one end of the region. False if the regions beyond cannot make way.
bool Arena::extend(int pool, int direction) {
  Region& region = regions_[pool];
  const int address = direction == kUp ? region.end : region.first - 1;
  if (address < 0 || address >= region.limit) return false;
  if (const int next = neighbour(pool, direction); next != kNoId) {
    const Region& other = regions_[next];
    while (direction == kUp ? (address + 1) * region.bytes > other.first * other.bytes
                            : address * region.bytes < other.end * other.bytes) {
      if (other.holes.empty() && !extend(next, direction)) return false;
      shrink(next, -direction);
    }
  }
  zero_if_reused(pool, address);
  (direction == kUp ? region.end : region.first) += direction;
  region.holes.insert(address);
  return true;
}

// Gives up the address at one end of the region, which must have a hole.
void Arena::shrink(int pool, int direction) {
  Region& region = regions_[pool];
  const int edge = direction == kUp ? region.end - 1 : region.first;
  if (region.holes.erase(edge) == 0) {
    const int id = region.ids.extract(edge).mapped();
    const int address = region.addresses[id] = take_hole(pool);
    region.ids[address] = id;
    copy_block(runner_, pool, edge, address);
  }
  (direction == kUp ? region.end : region.first) -= direction;
}

// Attention multiplies the unwritten positions of a block by zero, and another pool's bytes may read as NaN.
void Arena::zero_if_reused(int pool, int address) {
  Region& region = regions_[pool];
  const int64_t start = address * region.bytes;
  region.lowest = std::min(region.lowest, start);
  region.highest = std::max(region.highest, start + region.bytes);
  const bool is_reused = std::ranges::any_of(order_, [&](int other) {
    return other != pool && start < regions_[other].highest && start + region.bytes > regions_[other].lowest;
  });
  if (!is_reused || pool == spec_.state_pool()) return;
  zeros_.resize(region.bytes);
  runner_.write_block(pool, address, zeros_);
}

// The farthest from the edge that may have to move, which also keeps the touched memory small.
int Arena::take_hole(int pool) {
  std::set<int>& holes = regions_[pool].holes;
  const bool is_top = order_.size() > 1 && pool == order_.back();
  return holes.extract(is_top ? std::prev(holes.end()) : holes.begin()).value();
}

}  // namespace sluice::engine
