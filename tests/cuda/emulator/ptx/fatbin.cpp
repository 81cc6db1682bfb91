#include "emulator/ptx/fatbin.h"

#include <lz4.h>
#include <zstd.h>

#include <cstdint>
#include <cstring>

#include "emulator/error.h"

namespace sluice::emulator {
namespace {

// NVIDIA does not publish these. They are what `fatbinary` of CUDA 13.0 writes.
struct Header {
  uint32_t magic;
  uint16_t version;
  uint16_t header_bytes;
  uint64_t bytes;
};

struct Entry {
  uint16_t kind;
  uint16_t version;
  uint32_t header_bytes;
  uint64_t padded_bytes;
  uint32_t compressed_bytes;
  uint32_t unused[2];
  uint32_t architecture;
  uint64_t name;
  uint64_t flags;
  uint64_t reserved;
  uint64_t plain_bytes;
};

constexpr uint32_t kFatbinMagic = 0xBA55ED50;
constexpr uint32_t kElfMagic = 0x464C457F;
constexpr uint16_t kPtx = 1;
constexpr uint64_t kLz4 = 0x2000;
constexpr uint64_t kZstd = 0x8000;

std::string decompress(const Entry& entry) {
  const char* payload = reinterpret_cast<const char*>(&entry) + entry.header_bytes;
  if ((entry.flags & (kLz4 | kZstd)) == 0) return {payload, entry.padded_bytes};
  std::string text(entry.plain_bytes, '\0');
  const size_t written = entry.flags & kZstd
                             ? ZSTD_decompress(text.data(), text.size(), payload, entry.compressed_bytes)
                             : LZ4_decompress_safe(payload, text.data(), entry.compressed_bytes, text.size());
  require(written == text.size(), CUDA_ERROR_INVALID_IMAGE, "the fatbin's PTX does not decompress");
  return text;
}

}  // namespace

std::string extract_ptx(const void* image, int architecture) {
  const auto* bytes = static_cast<const char*>(image);
  uint32_t magic = 0;
  std::memcpy(&magic, bytes, strnlen(bytes, sizeof magic));
  require(magic != kElfMagic, CUDA_ERROR_NO_BINARY_FOR_GPU, "the image is a cubin, and only PTX is emulated");
  if (magic != kFatbinMagic) return bytes;
  require(reinterpret_cast<uintptr_t>(image) % 8 == 0, CUDA_ERROR_INVALID_IMAGE,
          "a fatbin must be aligned to 8 bytes");

  const auto& header = *static_cast<const Header*>(image);
  const Entry* best = nullptr;
  for (uint64_t at = 0; at < header.bytes;) {
    const auto& entry = *reinterpret_cast<const Entry*>(bytes + header.header_bytes + at);
    at += entry.header_bytes + entry.padded_bytes;
    require(entry.header_bytes >= sizeof entry && at <= header.bytes, CUDA_ERROR_INVALID_IMAGE,
            "the fatbin is damaged");
    if (entry.kind != kPtx || static_cast<int>(entry.architecture) > architecture) continue;
    if (best == nullptr || entry.architecture > best->architecture) best = &entry;
  }
  require(best != nullptr, CUDA_ERROR_NO_BINARY_FOR_GPU, "the fatbin has no PTX for sm_{} or older",
          architecture);
  std::string text = decompress(*best);
  text.resize(std::strlen(text.c_str()));
  return text;
}

}  // namespace sluice::emulator
