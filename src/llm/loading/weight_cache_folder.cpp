#include "llm/loading/weight_cache_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <memory>
#include <system_error>
#include <utility>
#include <vector>

#include "base/available_memory.h"
#include "base/log.h"
#include "checkpoint/mapped_file.h"
#include "llm/loading/fingerprint.h"

namespace sluice::llm {
namespace {

namespace fs = std::filesystem;
using engine::Digest;
using engine::extend;
using namespace std::chrono_literals;

constexpr std::string_view kEntry = ".sluice-weights";
constexpr std::string_view kRecord = ".sluice-digest";
constexpr std::string_view kPartial = "partial.sluice-writing";
constexpr auto kRecordLife = 90 * 24h;

std::string hex(const Digest& digest) {
  std::string text;
  for (const std::byte byte : digest) text += fmt::format("{:02x}", static_cast<unsigned>(byte));
  return text;
}

std::string entry_name(const Digest& key, const Digest& content) {
  return fmt::format("{}-{}{}", hex(key), hex(extend(key, content)), kEntry);
}

bool has_key(const fs::path& file, const Digest& key) {
  return file.extension() == kEntry && file.filename().string().starts_with(hex(key));
}

[[noreturn]] void fail(std::string_view action, const fs::path& path) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(), fmt::format("cannot {} {}", action, path.string()));
}

void write_durably(const fs::path& path, const WeightCache::Parts& parts) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "wbxe"), std::fclose);
  if (!file) fail("create", path);
  for (const std::span<const std::byte> part : parts) {
    if (std::fwrite(part.data(), 1, part.size(), file.get()) != part.size()) fail("write", path);
  }
  if (std::fflush(file.get()) != 0 || ::fsync(fileno(file.get())) != 0) fail("write", path);
}

}  // namespace

// Any write to a file changes its ctime, which no program can set back.
struct WeightCacheFolder::Stamp {
  explicit Stamp(const fs::path& file) {
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0) fail("read", file);
    id = extend(Digest{}, fmt::format("{} {} {} {}.{} {}.{}", status.st_dev, status.st_ino, status.st_size,
                                      status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
                                      status.st_ctim.tv_nsec));
    const std::chrono::nanoseconds modified = status.st_mtim.tv_sec * 1s + status.st_mtim.tv_nsec * 1ns;
    is_settled = std::chrono::system_clock::now().time_since_epoch() - modified >
                 (status.st_mtim.tv_nsec == 0 ? 2000ms : 20ms);
  }

  Digest id;
  bool is_settled;  // another write within the same tick of the file system's clock would not show
};

WeightCacheFolder::Lock::Lock(const WeightCacheFolder& folder)
    : descriptor_(::open((folder.path_ / "sluice-lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail("write to", folder.path_);
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return;
  if (errno == EWOULDBLOCK) log::info("weight cache: waiting for another process to store its weights");
  while (::flock(descriptor_, LOCK_EX) != 0) {
    if (errno == EINTR) continue;
    ::close(descriptor_);
    fail("lock", folder.path_);
  }
}

WeightCacheFolder::Lock::~Lock() { ::close(descriptor_); }

WeightCacheFolder::WeightCacheFolder(fs::path path, uint64_t max_bytes)
    : path_(std::move(path)), max_bytes_(max_bytes) {
  fs::create_directories(path_);
}

fs::path WeightCacheFolder::record_of(const Stamp& stamp) const {
  return path_ / hex(stamp.id).append(kRecord);
}

// A record that cannot be written, or is torn, only costs reading the file again.
void WeightCacheFolder::remember(const Stamp& stamp, const Digest& digest) const {
  const std::array record = {digest, extend(stamp.id, digest)};
  if (stamp.is_settled)
    std::ofstream(record_of(stamp), std::ios::binary)
        .write(reinterpret_cast<const char*>(&record), sizeof record);
}

Digest WeightCacheFolder::digest_of(const fs::path& file) const {
  const Stamp stamp(file);
  std::array<Digest, 2> record{};
  std::ifstream(record_of(stamp), std::ios::binary).read(reinterpret_cast<char*>(&record), sizeof record);
  if (record[1] == extend(stamp.id, record[0])) {
    std::error_code ignored;
    fs::last_write_time(record_of(stamp), fs::file_time_type::clock::now(), ignored);
    return record[0];
  }
  const Digest digest = hash_file(file);
  if (Stamp(file).id != stamp.id)
    throw std::runtime_error(file.string() + " changed while it was being read");
  remember(stamp, digest);
  return digest;
}

Tensor WeightCacheFolder::find(const Digest& key, size_t bytes) const {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const fs::path& file = entry.path();
    if (!has_key(file, key) || !entry.is_regular_file()) continue;
    const Stamp stamp(file);
    const auto mapped = std::make_shared<checkpoint::MappedFile>(file);
    if (mapped->bytes().size() == bytes && file.filename() == entry_name(key, digest_of(file)) &&
        Stamp(file).id == stamp.id)
      return {.data = mapped->bytes().data(), .storage = mapped};
  }
  return {};
}

// A process that has a removed entry mapped keeps it.
void WeightCacheFolder::make_room(const Digest& key, size_t bytes) const {
  std::vector<std::pair<fs::file_time_type, fs::path>> by_last_use;
  uint64_t total = bytes;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const fs::path& file = entry.path();
    if (has_key(file, key)) {
      log::warning(fmt::format("weight cache: {} is damaged, and is removed", file.string()));
      fs::remove(file);
    } else if (file.filename() == kPartial ||
               (file.extension() == kRecord &&
                entry.last_write_time() < fs::file_time_type::clock::now() - kRecordLife)) {
      fs::remove(file);
    } else if (file.extension() == kEntry && entry.is_regular_file()) {
      // The entry's own dates must stay, so each use is noted on its record.
      std::error_code no_record;
      by_last_use.emplace_back(
          std::max(entry.last_write_time(), fs::last_write_time(record_of(Stamp(file)), no_record)), file);
      total += entry.file_size();
    }
  }
  if (bytes > max_bytes_) {
    throw std::runtime_error(fmt::format("the packed weights take {}, and --weight-cache-dir-max-bytes is {}",
                                         bytes_text(bytes), bytes_text(max_bytes_)));
  }
  std::ranges::sort(by_last_use);
  for (const auto& [time, file] : by_last_use) {
    if (total <= max_bytes_) break;
    total -= fs::file_size(file);
    fs::remove(record_of(Stamp(file)));
    fs::remove(file);
  }
}

void WeightCacheFolder::store(const Digest& key, const WeightCache::Parts& parts) const {
  const fs::path partial = path_ / kPartial;
  try {
    write_durably(partial, parts);
    const Digest content = hash_file(partial);
    const fs::path file = path_ / entry_name(key, content);
    fs::rename(partial, file);
    remember(Stamp(file), content);
  } catch (const std::runtime_error&) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

}  // namespace sluice::llm
