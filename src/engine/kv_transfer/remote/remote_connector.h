// Reads records from another process, over a blocking connection on a thread of its own.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/remote/reconnecting.h"

namespace sluice::engine {

// Records are moved in batches of about this size, each in one round trip.
inline constexpr size_t kBatchBytes = size_t{16} << 20;
inline constexpr size_t kMaxBatchRecords = 4096;

struct RecordRead {
  Digest key{};
  size_t bytes = 0;
  KvConnector::Status status = KvConnector::Status::kUnavailable;
  std::vector<std::byte> payload;
};

// Both methods get at most kMaxBatchRecords. After either has thrown, the connection is only destroyed.
class RecordSource {
 public:
  virtual ~RecordSource() = default;

  virtual std::vector<bool> match(std::span<const Digest> keys) = 0;
  // Sets each one's status, which is kLoaded only if its size and checksum are right.
  virtual void load(std::span<RecordRead> reads) = 0;
};

// Makes a write to a closed socket fail on this thread, where it would end the process.
void block_sigpipe();

// It saves nothing. While the source is down, it has no records and keeps nobody waiting.
class RemoteConnector : public KvConnector {
 public:
  // `name` is for the log.
  RemoteConnector(const std::string& name, Reconnecting<RecordSource>::Connect connect);

  void match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) override;
  void load(const Digest& key, size_t bytes,
            std::function<void(Status, std::vector<std::byte>)> done) override;
  void save(const Digest& /*key*/, std::vector<std::byte> /*payload*/) override {}
  bool renew(const Digest& /*key*/) override { return true; }
  void discard(const Digest& /*key*/) override {}
  void clear(const Digest& /*model*/) override {}
  bool can_hold(size_t /*records*/, uint64_t /*bytes*/) const override { return false; }
  bool is_backed_up() const override { return false; }
  void flush() override {}

  // Whether destroying it would wait for nothing.
  bool is_idle() const { return open_tasks_ == 0; }

 protected:
  // Finishes what was asked for. A derived class whose callbacks use its members calls it when destroyed.
  void stop_reading() { reader_.stop(); }

 private:
  using Loaded = std::function<void(Status, std::vector<std::byte>)>;

  void post(std::function<void()> task);
  void probe();
  void load_batch();

  const std::string name_;
  Reconnecting<RecordSource> source_;
  std::mutex mutex_;
  std::deque<std::pair<RecordRead, Loaded>> wanted_;
  std::atomic<int> open_tasks_ = 0;
  bool has_seen_damage_ = false;  // used by the reader only
  WorkerPool reader_{1};          // last, so that its thread ends first
};

}  // namespace sluice::engine
