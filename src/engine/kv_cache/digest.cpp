#include "engine/kv_cache/digest.h"

#include <openssl/evp.h>

#include <memory>
#include <stdexcept>

namespace sluice::engine {

Digest digest(const Digest& head, std::span<const std::byte> body) {
  // Looking the algorithm up costs more than hashing a block's tokens.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  Digest result;
  if (!context || EVP_DigestInit_ex(context.get(), algorithm, nullptr) != 1 ||
      EVP_DigestUpdate(context.get(), head.data(), head.size()) != 1 ||
      EVP_DigestUpdate(context.get(), body.data(), body.size()) != 1 ||
      EVP_DigestFinal_ex(context.get(), reinterpret_cast<unsigned char*>(result.data()), nullptr) != 1) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256; check its configuration");
  }
  return result;
}

}  // namespace sluice::engine
