// A prefill server's copies of the blocks that decode servers are to fetch.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "engine/kv_transfer/kv_connector.h"

namespace sluice::engine {

// It is in host memory, apart from the cache, so a transfer neither waits for a step nor holds cache blocks.
// Over its size, the least recently used records go first.
class SendBuffer final : public KvConnector {
 public:
  using Payload = std::shared_ptr<const std::vector<std::byte>>;

  explicit SendBuffer(uint64_t max_bytes) : max_bytes_(max_bytes) {}

  // Null if it is not there. The payload outlives the record's eviction.
  Payload find(const Digest& key) const;
  // Whether it has records, but none with the model id of `key`.
  bool has_only_other_models(const Digest& key) const;

  void match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) override;
  void load(const Digest& key, size_t bytes,
            std::function<void(Status, std::vector<std::byte>)> done) override;
  void save(const Digest& key, std::vector<std::byte> payload) override;
  bool renew(const Digest& key) override;
  void discard(const Digest& key) override;
  void clear(const Digest& model) override;
  bool can_hold(size_t records, uint64_t bytes) const override;
  bool is_backed_up() const override { return false; }
  void flush() override {}

 private:
  struct Entry {
    Payload payload;
    std::list<Digest>::iterator age;
  };
  using Entries = std::map<Digest, Entry>;

  // These two need the mutex.
  Entries::const_iterator first_of_model(const Digest& key) const;
  Entries::const_iterator erase(Entries::const_iterator entry);

  const uint64_t max_bytes_;
  mutable std::mutex mutex_;
  Entries entries_;
  std::list<Digest> by_age_;  // oldest first
  uint64_t total_bytes_ = 0;
  mutable std::atomic<bool> has_warned_ = false;
};

}  // namespace sluice::engine
