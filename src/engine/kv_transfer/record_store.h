// A folder of records within a size cap, and the thread that writes them.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/kv_cache/digest.h"
#include "engine/options.h"

namespace sluice::engine {

// Called from one thread. Files in the folder that are not named like records are left alone.
class RecordStore {
 public:
  // Throws std::runtime_error if the folder cannot be made or written to.
  explicit RecordStore(DiskCacheOptions options);
  // Finishes the writes that were asked for.
  ~RecordStore();

  // Whether the record has been written.
  bool contains(const Digest& key) const;
  // Makes a record the last to be deleted. False if it is neither written nor about to be.
  bool touch(const Digest& key);
  // Whether so much waits to be written that the caller should hold back.
  bool is_backed_up() const;
  void put(const Digest& key, std::vector<std::byte> payload);
  // Reads on the calling thread. False if the record is damaged.
  bool get(const Digest& key, std::span<std::byte> payload) const;
  void discard(const Digest& key);
  void clear();
  // Waits until all that was asked for is done.
  void flush();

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
  // These three need the mutex.
  void add(const Digest& key, uint64_t bytes, bool written);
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
};

}  // namespace sluice::engine
