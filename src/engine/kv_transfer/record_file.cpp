#include "engine/kv_transfer/record_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>

namespace sluice::engine {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr std::string_view kExtension = ".kv";
constexpr std::string_view kTemporarySuffix = ".tmp-XXXXXX";

std::string header(const Digest& key, std::span<const std::byte> payload) {
  const Digest checksum = digest(key, payload);
  return std::string(kRecordMagic).append(reinterpret_cast<const char*>(checksum.data()), checksum.size());
}

bool write_all(int descriptor, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes = bytes.subspan(written);
  }
  return true;
}

}  // namespace

std::string record_name(const Digest& key) {
  std::string name;
  for (const std::byte byte : key) {
    name += kHexDigits[std::to_integer<int>(byte) >> 4];
    name += kHexDigits[std::to_integer<int>(byte) & 15];
  }
  return name.append(kExtension);
}

std::optional<Digest> record_key(std::string_view name) {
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
  const std::string head = header(key, payload);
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

bool read_record(const std::filesystem::path& file, const Digest& key, std::span<std::byte> payload) {
  std::ifstream in(file, std::ios::binary);
  std::string head(kRecordHeaderBytes, '\0');
  in.read(head.data(), std::ssize(head));
  in.read(reinterpret_cast<char*>(payload.data()), std::ssize(payload));
  return in && in.peek() == std::ifstream::traits_type::eof() && head == header(key, payload);
}

}  // namespace sluice::engine
