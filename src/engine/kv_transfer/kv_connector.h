// A store of KV cache blocks outside the process, such as a folder, another server or a shared database.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "engine/kv_cache/digest.h"
#include "sluice/kv_transfer.h"

namespace sluice::engine {

// A record is one block or state. Its key is a hash of the model's content, the layout id, the salt and all
// tokens up to its end, so a record never changes, and any number of servers may share a store. The first
// bytes of a key are the same for all of a model's records.
inline constexpr size_t kModelIdBytes = 8;

inline bool same_model(const Digest& a, const Digest& b) {
  return std::equal(a.begin(), a.begin() + kModelIdBytes, b.begin());
}

// Any thread may call any method, and only `flush` waits for the store. A callback is called exactly once, on
// any thread, also when the store fails or does not answer.
class KvConnector {
 public:
  enum class Status {
    kLoaded,
    kMissing,
    kDamaged,
    kUnavailable,  // the record may be sound, and a later read may succeed
  };

  virtual ~KvConnector() = default;

  // Says which of the records it has. A store that fails has none.
  virtual void match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) = 0;
  // With kLoaded, the payload has `bytes` bytes, and is what was saved under this key.
  virtual void load(const Digest& key, size_t bytes,
                    std::function<void(Status, std::vector<std::byte> payload)> done) = 0;
  virtual void save(const Digest& key, std::vector<std::byte> payload) = 0;

  // Makes a record the last to be evicted. True only if it is known to be saved, or about to be.
  virtual bool renew(const Digest& key) = 0;
  virtual void discard(const Digest& key) = 0;
  // Discards the records whose keys start with the same model id as `model`.
  virtual void clear(const Digest& model) = 0;

  // Whether records that take this much, together, can all be kept.
  virtual bool can_hold(size_t records, uint64_t bytes) const = 0;
  // Whether so much waits to be saved that the caller should hold back.
  virtual bool is_backed_up() const = 0;
  // Waits until all that was to be saved or discarded has been.
  virtual void flush() = 0;

  // What takes its place for a request with these parameters, or null. It must not outlive this one.
  virtual std::shared_ptr<KvConnector> for_request(const KvTransferParams& /*params*/) { return nullptr; }
};

}  // namespace sluice::engine
