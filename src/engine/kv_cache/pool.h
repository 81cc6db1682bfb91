// The block pool of one KV cache group, or the pool of recurrent state slots.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <queue>
#include <vector>

namespace sluice::engine {

// An id has two reference counts: sequences *use* it, and the prefix trie *keeps* it. If only kept, it is
// evictable.
class Pool {
 public:
  struct Entry {
    int uses = 0;
    int keeps = 0;
    uint32_t generation = 0;  // changes whenever the id is freed
  };

  explicit Pool(int size) : size_(size) {}

  int size() const { return size_; }
  int in_use() const { return in_use_; }
  int available() const { return size_ - in_use_; }
  // Ids from here up were never handed out, so their memory was never touched.
  int high_water() const { return static_cast<int>(entries_.size()); }
  int free_count() const { return size_ - high_water() + static_cast<int>(free_.size()); }
  const Entry& operator[](int id) const { return entries_[id]; }

  // The lowest free id, with one use.
  std::optional<int> take() {
    if (free_count() == 0) return std::nullopt;
    int id = high_water();
    if (free_.empty()) {
      entries_.emplace_back();
    } else {
      id = free_.top();
      free_.pop();
    }
    use(id);
    return id;
  }

  void use(int id) {
    if (entries_[id].uses++ == 0) ++in_use_;
  }
  void unuse(int id) {
    if (--entries_[id].uses == 0) --in_use_;
    free_if_unheld(id);
  }
  void keep(int id) { ++entries_[id].keeps; }
  void unkeep(int id) {
    --entries_[id].keeps;
    free_if_unheld(id);
  }

 private:
  void free_if_unheld(int id) {
    Entry& entry = entries_[id];
    if (entry.uses > 0 || entry.keeps > 0) return;
    ++entry.generation;
    free_.push(id);
  }

  int size_;
  int in_use_ = 0;
  std::vector<Entry> entries_;
  std::priority_queue<int, std::vector<int>, std::greater<>> free_;
};

}  // namespace sluice::engine
