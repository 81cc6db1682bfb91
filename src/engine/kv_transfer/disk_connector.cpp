#include "engine/kv_transfer/disk_connector.h"

#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "base/current_error.h"
#include "base/log.h"
#include "engine/kv_transfer/record_file.h"

namespace sluice::engine {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxQueuedBytes = size_t{128} << 20;

}  // namespace

DiskConnector::DiskConnector(DiskCacheOptions options) : options_(std::move(options)) {
  std::error_code error;
  // Cached blocks reveal users' prompts.
  if (fs::create_directories(options_.directory, error)) {
    fs::permissions(options_.directory, fs::perms::owner_all, error);
  }
  if (!error && ::access(options_.directory.c_str(), R_OK | W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    throw std::runtime_error("cannot keep the KV cache in " + options_.directory.string() + ": " +
                             error.message() + "; give --kv-cache-dir a folder that you may write to");
  }
  scan();
  writer_ = std::thread([this] { work(); });
}

DiskConnector::~DiskConnector() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

void DiskConnector::match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) {
  std::vector<bool> stored;
  stored.reserve(keys.size());
  for (const Digest& key : keys) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    stored.push_back(found != entries_.end() && found->second.written);
  }
  done(std::move(stored));
}

void DiskConnector::load(const Digest& key, size_t bytes,
                         std::function<void(Status, std::vector<std::byte>)> done) {
  readers_.post([this, key, bytes, done = std::move(done)] {
    std::vector<std::byte> payload;
    Status status = Status::kUnavailable;
    try {
      payload.resize(bytes);
      status = read_record(path(key), key, payload);
    } catch (...) {
      log::warning("a file of the disk cache could not be read: " + current_error());
    }
    if (status == Status::kMissing) {
      const std::lock_guard lock(mutex_);
      forget(key);
    }
    done(status, std::move(payload));
  });
}

bool DiskConnector::can_hold(size_t records, uint64_t bytes) const {
  return records * kRecordHeaderBytes + bytes <= options_.max_bytes;
}

bool DiskConnector::renew(const Digest& key) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return false;
  by_age_.splice(by_age_.end(), by_age_, found->second.age);
  enqueue({Action::kTouch, key});
  return true;
}

bool DiskConnector::is_backed_up() const {
  const std::lock_guard lock(mutex_);
  return queued_bytes_ >= kMaxQueuedBytes;
}

void DiskConnector::save(const Digest& key, std::vector<std::byte> payload) {
  const std::lock_guard lock(mutex_);
  if (entries_.contains(key)) return;
  add(key, kRecordHeaderBytes + payload.size(), false);
  if (entries_.contains(key)) enqueue({Action::kWrite, key, std::move(payload)});
}

void DiskConnector::discard(const Digest& key) {
  const std::lock_guard lock(mutex_);
  remove(key);
}

void DiskConnector::clear(const Digest& model) {
  const std::lock_guard lock(mutex_);
  for (auto next = by_age_.begin(); next != by_age_.end();) {
    const Digest& key = *next++;
    if (same_model(key, model)) remove(key);
  }
}

void DiskConnector::flush() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return tasks_.empty(); });
}

fs::path DiskConnector::path(const Digest& key) const { return options_.directory / record_name(key); }

void DiskConnector::scan() {
  std::vector<std::tuple<fs::file_time_type, Digest, uint64_t>> found;
  for (const fs::directory_entry& file : fs::directory_iterator(options_.directory)) {
    const std::optional<Digest> key = key_of_record(file.path().filename().string());
    std::error_code error;
    if (!key || !file.is_regular_file(error)) continue;
    if (file.path().filename() != record_name(*key)) {
      fs::remove(file.path(), error);  // left by a crash
      continue;
    }
    const uint64_t bytes = file.file_size(error);
    if (!error) found.emplace_back(file.last_write_time(error), *key, bytes);
  }
  std::ranges::sort(found);
  for (const auto& [time, key, bytes] : found) add(key, bytes, true);
}

void DiskConnector::add(const Digest& key, uint64_t bytes, bool written) {
  entries_[key] = {bytes, written, by_age_.insert(by_age_.end(), key)};
  total_bytes_ += bytes;
  while (total_bytes_ > options_.max_bytes) remove(by_age_.front());
}

// Leaves its file alone. False if it was unknown.
bool DiskConnector::forget(const Digest& key) {
  const auto entry = entries_.extract(key);
  if (!entry) return false;
  total_bytes_ -= entry.mapped().bytes;
  by_age_.erase(entry.mapped().age);
  return true;
}

void DiskConnector::remove(Digest key) {
  if (forget(key)) enqueue({Action::kDelete, key});
}

void DiskConnector::enqueue(Task task) {
  queued_bytes_ += sizeof task + task.payload.size();
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

void DiskConnector::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const Task& task = tasks_.front();
    lock.unlock();
    const bool succeeded = perform(task);
    lock.lock();
    const auto entry = entries_.find(task.key);
    if (entry != entries_.end() && task.action == Action::kWrite) entry->second.written = succeeded;
    // A touch fails when someone deleted the file. Forgetting it lets the next turn write it again.
    if (entry != entries_.end() && !succeeded && (task.action == Action::kWrite || entry->second.written)) {
      forget(task.key);
    }
    queued_bytes_ -= sizeof task + task.payload.size();
    tasks_.pop_front();
    if (tasks_.empty()) changed_.notify_all();
  }
}

bool DiskConnector::perform(const Task& task) {
  const fs::path file = path(task.key);
  std::error_code error;
  if (task.action == Action::kDelete) {
    fs::remove(file, error);
    return true;
  }
  if (task.action == Action::kWrite) {
    error = write_record(file, task.key, task.payload);
    if (error && !failing_ && options_.warn) {
      options_.warn("cannot write to the KV cache folder " + options_.directory.string() + ": " +
                    error.message() + "; new prefixes stay in memory only until that is mended");
    }
    failing_ = static_cast<bool>(error);
  }
  // The time orders records after a restart, and the kernel's own stamps are too coarse for that.
  if (!error) fs::last_write_time(file, fs::file_time_type::clock::now(), error);
  return !error;
}

}  // namespace sluice::engine
