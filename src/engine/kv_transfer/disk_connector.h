// The disk cache: a folder of records within a size cap, and the threads that read and write them.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/worker_pool.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/options.h"

namespace sluice::engine {

// Files in the folder that are not named like records are left alone.
class DiskConnector final : public KvConnector {
 public:
  // Throws std::runtime_error if the folder cannot be made or written to.
  explicit DiskConnector(DiskCacheOptions options);
  // Finishes the reads and writes that were asked for.
  ~DiskConnector() override;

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

 private:
  enum class Action { kWrite, kTouch, kDelete };
  struct Task {
    Action action;
    Digest key;
    std::vector<std::byte> payload;
  };
  struct Entry {
    uint64_t bytes = 0;
    bool written = false;
    std::list<Digest>::iterator age;
  };

  std::filesystem::path path(const Digest& key) const;
  void scan();
  // These four need the mutex.
  void add(const Digest& key, uint64_t bytes, bool written);
  bool forget(const Digest& key);
  void remove(Digest key);
  void enqueue(Task task);

  void work();
  bool perform(const Task& task);

  const DiskCacheOptions options_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Digest, Entry> entries_;
  std::list<Digest> by_age_;  // oldest first
  uint64_t total_bytes_ = 0;
  std::deque<Task> tasks_;  // the first stays here while it is performed
  size_t queued_bytes_ = 0;
  bool stopping_ = false;
  bool failing_ = false;  // used by the writer thread only
  std::thread writer_;
  WorkerPool readers_{2};  // last, so that its threads end first
};

}  // namespace sluice::engine
