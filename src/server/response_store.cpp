#include "server/response_store.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sqlite3.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/available_memory.h"
#include "base/log.h"

namespace sluice::server {
namespace {

constexpr int kVersion = 1;  // SQLite's user_version
constexpr int kBusyMilliseconds = 5000;
constexpr const char* kInMemory = ":memory:";  // to SQLite
constexpr int64_t kMaxBytesInMemory = int64_t{256} << 20;

class Statement {
 public:
  // Bound text must outlive the statement.
  template <typename... Values>
  Statement(sqlite3* database, const char* sql, const Values&... values) : database_(database) {
    sqlite3_stmt* prepared = nullptr;
    check(sqlite3_prepare_v2(database, sql, -1, &prepared, nullptr));
    statement_.reset(prepared);
    [[maybe_unused]] int index = 0;
    (bind(++index, values), ...);
  }

  // True while there is a row.
  bool step() { return check(sqlite3_step(statement_.get())) == SQLITE_ROW; }

  int64_t first_integer() { return step() ? sqlite3_column_int64(statement_.get(), 0) : 0; }

  std::string text(int column) const {
    const auto* bytes = reinterpret_cast<const char*>(sqlite3_column_text(statement_.get(), column));
    return {bytes, bytes + sqlite3_column_bytes(statement_.get(), column)};
  }

 private:
  void bind(int index, int64_t value) { check(sqlite3_bind_int64(statement_.get(), index, value)); }
  void bind(int index, std::string_view value) {
    check(sqlite3_bind_text64(statement_.get(), index, value.empty() ? "" : value.data(), value.size(),
                              SQLITE_STATIC, SQLITE_UTF8));
  }

  int check(int status) const {
    if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return status;
    throw std::runtime_error(fmt::format("the response store failed: {}", sqlite3_errmsg(database_)));
  }

  sqlite3* database_;
  std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> statement_{nullptr, sqlite3_finalize};
};

void create_tables(sqlite3* database) {
  for (const char* sql : {"CREATE TABLE IF NOT EXISTS responses (id TEXT PRIMARY KEY, stored INTEGER NOT "
                          "NULL, response TEXT NOT NULL, "
                          "input TEXT NOT NULL)",
                          "CREATE INDEX IF NOT EXISTS responses_by_age ON responses (stored)"}) {
    Statement(database, sql).step();
  }
  Statement(database, fmt::format("PRAGMA user_version = {}", kVersion).c_str()).step();
}

int64_t used_bytes(sqlite3* database) {
  return Statement(database,
                   "SELECT (page_count - freelist_count) * page_size "
                   "FROM pragma_page_count, pragma_freelist_count, pragma_page_size")
      .first_integer();
}

// It creates nothing, since most servers never store a response.
std::error_code check_writable(const std::filesystem::path& file) {
  std::error_code error;
  if (std::filesystem::exists(file, error) && ::access(file.c_str(), R_OK | W_OK) != 0)
    return {errno, std::generic_category()};
  std::filesystem::path folder = std::filesystem::absolute(file, error).parent_path();
  while (folder.has_relative_path() && !std::filesystem::exists(folder, error)) folder = folder.parent_path();
  // Only a real file shows what root may do.
  std::string probe = folder / ".sluice-XXXXXX";
  const int descriptor = ::mkostemp(probe.data(), O_CLOEXEC);
  if (descriptor < 0) return {errno, std::generic_category()};
  ::close(descriptor);
  ::unlink(probe.c_str());
  return {};
}

std::string age_text(int64_t seconds) {
  for (const auto& [unit, name] :
       {std::pair{86400, "day"}, std::pair{3600, "hour"}, std::pair{60, "minute"}}) {
    if (seconds % unit == 0) return fmt::format("{} {}{}", seconds / unit, name, seconds == unit ? "" : "s");
  }
  return fmt::format("{} s", seconds);
}

}  // namespace

ResponseStore::ResponseStore(StoreOptions options) : options_(std::move(options)) {
  if (!is_on()) return;
  const std::error_code error = check_writable(options_.file);
  if (!error) return;
  log::warning(
      fmt::format("the response store {} cannot be written ({}), so responses are kept in memory and end "
                  "with this process; "
                  "name another file with --response-store",
                  options_.file.string(), error.message()));
  options_.file = kInMemory;
  options_.max_bytes = std::min(options_.max_bytes, kMaxBytesInMemory);
}

std::string ResponseStore::summary() const {
  if (!is_on()) return "responses are not stored (--response-store none)";
  return fmt::format(
      "/v1/responses stores requests and replies in {} for {}, up to {}; --response-store none turns that "
      "off",
      options_.file == kInMemory ? "memory" : options_.file.string(), age_text(options_.max_age_seconds),
      bytes_text(options_.max_bytes));
}

sqlite3* ResponseStore::database() {
  if (database_) return database_.get();
  const std::filesystem::path& file = options_.file;
  if (file.has_parent_path()) std::filesystem::create_directories(file.parent_path());
  // It holds users' conversations. SQLite would create it readable by all.
  const int created =
      file == kInMemory ? -1 : ::open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (created >= 0) ::close(created);
  sqlite3* opened = nullptr;
  const int status = sqlite3_open_v2(file.c_str(), &opened, SQLITE_OPEN_READWRITE, nullptr);
  std::shared_ptr<sqlite3> database(opened, sqlite3_close);
  if (status != SQLITE_OK) {
    throw std::runtime_error(
        fmt::format("cannot open the response store {}: {}", file.string(), sqlite3_errstr(status)));
  }
  sqlite3_busy_timeout(opened, kBusyMilliseconds);
  const int64_t version = Statement(opened, "PRAGMA user_version").first_integer();
  if (version > kVersion) {
    throw std::runtime_error(
        fmt::format("the response store {} has version {}, and this sluice reads {}; choose another "
                    "file with --response-store",
                    file.string(), version, kVersion));
  }
  for (const char* sql :
       {"PRAGMA journal_mode = WAL", "PRAGMA synchronous = NORMAL", "PRAGMA secure_delete = ON"}) {
    Statement(opened, sql).step();
  }
  if (version == 0) create_tables(opened);
  database_ = std::move(database);
  return opened;
}

void ResponseStore::put(std::string_view id, const Entry& entry, int64_t now) {
  if (const size_t bytes = entry.response.size() + entry.input.size(); bytes > largest_entry()) {
    throw std::runtime_error(
        fmt::format("its {} bytes are more than a quarter of --response-store-max-bytes", bytes));
  }
  const std::lock_guard lock(mutex_);
  sqlite3* handle = database();
  Statement(handle, "DELETE FROM responses WHERE stored < ?", now - options_.max_age_seconds).step();
  Statement(handle, "INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?)", id, now, entry.response,
            entry.input)
      .step();
  while (used_bytes(handle) > options_.max_bytes) {
    Statement(handle,
              "DELETE FROM responses WHERE rowid = (SELECT rowid FROM responses WHERE id <> ? ORDER BY "
              "stored, rowid LIMIT 1)",
              id)
        .step();
    if (sqlite3_changes(handle) == 0) break;
  }
}

std::optional<ResponseStore::Entry> ResponseStore::find(std::string_view id, int64_t now) {
  const std::lock_guard lock(mutex_);
  Statement query(database(), "SELECT response, input FROM responses WHERE id = ? AND stored >= ?", id,
                  now - options_.max_age_seconds);
  if (!query.step()) return std::nullopt;
  return Entry{query.text(0), query.text(1)};
}

bool ResponseStore::erase(std::string_view id) {
  const std::lock_guard lock(mutex_);
  Statement(database(), "DELETE FROM responses WHERE id = ?", id).step();
  return sqlite3_changes(database()) > 0;
}

}  // namespace sluice::server
