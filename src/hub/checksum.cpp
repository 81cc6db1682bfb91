#include "hub/checksum.h"

#include <openssl/evp.h>

#include <array>
#include <fstream>
#include <memory>
#include <vector>

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

// The hub keeps larger files in LFS, so the SHA-1 that a mirror gives for one may be that of its LFS pointer.
constexpr uint64_t kMaxGitFileBytes = 10 << 20;

std::string digest(const EVP_MD* kind, std::string_view prefix, const fs::path& file) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(context.get(), kind, nullptr);
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::ifstream in(file, std::ios::binary);
  std::vector<char> buffer(size_t{1} << 20);
  while (in.read(buffer.data(), std::ssize(buffer)).gcount() > 0)
    EVP_DigestUpdate(context.get(), buffer.data(), in.gcount());
  std::array<unsigned char, EVP_MAX_MD_SIZE> sum{};
  unsigned length = 0;
  EVP_DigestFinal_ex(context.get(), sum.data(), &length);
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (unsigned i = 0; i < length; ++i) hex += {kDigits[sum[i] >> 4], kDigits[sum[i] & 15]};
  return hex;
}

}  // namespace

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool matches_etag(const fs::path& file, const std::string& etag) {
  if (is_hex(etag, 64)) return digest(EVP_sha256(), "", file) == etag;
  const uint64_t size = fs::file_size(file);
  if (!is_hex(etag, 40) || size > kMaxGitFileBytes) return true;
  // Git hashes a header too. A mirror that makes its own ETags does not.
  return digest(EVP_sha1(), "blob " + std::to_string(size) + '\0', file) == etag ||
         digest(EVP_sha1(), "", file) == etag;
}

}  // namespace sluice::hub
