// A size-bounded, approximately LRU cache. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace sluice::text {

// Two generations approximate the LRU order: when the young one is full it replaces the old one, and a hit in
// the old one moves the entry back to the young one.
template <typename Value>
class LruCache {
 public:
  // Each entry costs its key's size and `entry_cost`. Entries worth half of `capacity` are always kept.
  LruCache(size_t capacity, size_t entry_cost) : capacity_(capacity), entry_cost_(entry_cost) {}

  // Calls `make`, with no lock held, if there is no value for `key`.
  template <typename Make>
  std::shared_ptr<const Value> get(std::string_view key, const Make& make) {
    std::unique_lock lock(mutex_);
    if (const auto found = young_.find(key); found != young_.end()) return found->second;
    std::shared_ptr<const Value> value;
    if (const auto found = old_.find(key); found != old_.end()) {
      value = found->second;
    } else {
      lock.unlock();
      value = std::make_shared<const Value>(make());
      lock.lock();
    }
    const size_t cost = key.size() + entry_cost_;
    if (cost > capacity_ / 2) return value;
    if (young_cost_ + cost > capacity_ / 2) {
      old_ = std::move(young_);
      young_.clear();
      young_cost_ = 0;
    }
    if (young_.emplace(key, value).second) young_cost_ += cost;
    return value;
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Map = std::unordered_map<std::string, std::shared_ptr<const Value>, Hash, std::equal_to<>>;

  size_t capacity_;
  size_t entry_cost_;
  std::mutex mutex_;
  Map young_;
  Map old_;
  size_t young_cost_ = 0;
};

}  // namespace sluice::text
