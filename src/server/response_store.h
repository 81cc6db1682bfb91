// Stored responses, in an SQLite file that several servers may share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

struct sqlite3;

namespace sluice::server {

struct StoreOptions {
  std::filesystem::path file;  // empty: nothing is stored
  int64_t max_age_seconds = int64_t{30} * 24 * 3600;
  int64_t max_bytes = int64_t{1} << 30;
};

// Any thread may call any method. They touch the disk, and throw std::runtime_error when that fails. The file
// is opened at first use. What `put` has stored outlives a kill of the process.
class ResponseStore {
 public:
  struct Entry {
    std::string response;
    std::string input;
  };

  // If the file cannot be written, it warns and keeps responses in memory.
  explicit ResponseStore(StoreOptions options);

  // If not, the methods that touch the disk must not be called.
  bool is_on() const { return !options_.file.empty(); }
  // For the log: where responses are kept, and for how long.
  std::string summary() const;

  // Adds or replaces an entry, and drops the oldest ones that are then beyond the bounds. `now` is Unix time.
  void put(std::string_view id, const Entry& entry, int64_t now);
  // `put` refuses more, so that one entry cannot push out all the others.
  size_t largest_entry() const { return options_.max_bytes / 4; }
  std::optional<Entry> find(std::string_view id, int64_t now);
  bool erase(std::string_view id);

 private:
  sqlite3* database();

  StoreOptions options_;
  std::mutex mutex_;
  std::shared_ptr<sqlite3> database_;
};

}  // namespace sluice::server
