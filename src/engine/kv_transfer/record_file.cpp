#include "engine/kv_transfer/record_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

namespace sluice::engine {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr std::string_view kExtension = ".kv";
constexpr std::string_view kTemporarySuffix = ".tmp-XXXXXX";

bool write_all(int descriptor, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes = bytes.subspan(written);
  }
  return true;
}

// How many bytes there were before the end of the file, or -1.
ssize_t read_all(int descriptor, std::span<std::byte> bytes) {
  ssize_t total = 0;
  while (total < std::ssize(bytes)) {
    const ssize_t count = ::read(descriptor, bytes.data() + total, bytes.size() - total);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -1;
    if (count > 0) total += count;
  }
  return total;
}

}  // namespace

std::string record_header(const Digest& key, std::span<const std::byte> payload) {
  const Digest checksum = digest(key, payload);
  return std::string(kRecordMagic).append(reinterpret_cast<const char*>(checksum.data()), checksum.size());
}

std::string record_name(const Digest& key) {
  std::string name;
  for (const std::byte byte : key) {
    name += kHexDigits[std::to_integer<int>(byte) >> 4];
    name += kHexDigits[std::to_integer<int>(byte) & 15];
  }
  return name.append(kExtension);
}

std::optional<Digest> key_of_record(std::string_view name) {
  Digest key{};
  const size_t digits = 2 * key.size();
  if (name.find_first_not_of(kHexDigits) != digits) return std::nullopt;
  const std::string_view rest = name.substr(digits);
  if (rest != kExtension && !rest.starts_with(".kv.tmp-")) return std::nullopt;
  for (size_t i = 0; i < digits; ++i) {
    key[i / 2] = key[i / 2] << 4 | static_cast<std::byte>(kHexDigits.find(name[i]));
  }
  return key;
}

// No fsync: what a power cut leaves half written fails its checksum, and is a miss.
std::error_code write_record(const std::filesystem::path& file, const Digest& key,
                             std::span<const std::byte> payload) {
  const std::string head = record_header(key, payload);
  std::string temporary = file.string().append(kTemporarySuffix);
  const int descriptor = ::mkostemp(temporary.data(), O_CLOEXEC);
  if (descriptor < 0) return {errno, std::generic_category()};
  int error =
      write_all(descriptor, std::as_bytes(std::span(head))) && write_all(descriptor, payload) ? 0 : errno;
  if (::close(descriptor) != 0 && error == 0) error = errno;
  if (error == 0 && ::rename(temporary.c_str(), file.c_str()) != 0) error = errno;
  if (error != 0) ::unlink(temporary.c_str());
  return {error, std::generic_category()};
}

KvConnector::Status read_record(const std::filesystem::path& file, const Digest& key,
                                std::span<std::byte> payload) {
  using Status = KvConnector::Status;
  std::string head(kRecordHeaderBytes, '\0');
  std::array<std::byte, 1> excess{};
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return errno == ENOENT ? Status::kMissing : Status::kUnavailable;
  const std::array<ssize_t, 3> counts{read_all(descriptor, std::as_writable_bytes(std::span(head))),
                                      read_all(descriptor, payload), read_all(descriptor, excess)};
  ::close(descriptor);
  if (std::ranges::min(counts) < 0) return Status::kUnavailable;
  const bool is_whole = counts == std::array<ssize_t, 3>{std::ssize(head), std::ssize(payload), 0};
  return is_whole && head == record_header(key, payload) ? Status::kLoaded : Status::kDamaged;
}

}  // namespace sluice::engine
