// Several KvConnectors as one.
#pragma once

#include <memory>
#include <vector>

#include "engine/kv_transfer/kv_connector.h"

namespace sluice::engine {

// A record is read from the first that has it, and saved to all. With none, it is a store that stays empty.
class MultiConnector : public KvConnector {
 public:
  // A load that is under way does not keep them alive: someone must, until its callback.
  explicit MultiConnector(std::vector<std::shared_ptr<KvConnector>> parts) : parts_(std::move(parts)) {}
  ~MultiConnector() override;

  void match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) override;
  void load(const Digest& key, size_t bytes,
            std::function<void(Status, std::vector<std::byte>)> done) override;
  void save(const Digest& key, std::vector<std::byte> payload) override;
  bool renew(const Digest& key) override;
  void discard(const Digest& key) override;
  void clear(const Digest& model) override;
  bool can_hold(size_t records, uint64_t bytes) const override;
  bool is_backed_up() const override;
  void flush() override;

 protected:
  const std::vector<std::shared_ptr<KvConnector>>& parts() const { return parts_; }

 private:
  std::vector<std::shared_ptr<KvConnector>> parts_;
};

}  // namespace sluice::engine
