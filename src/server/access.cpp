#include "server/access.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cctype>

#include "sluice/error.h"

namespace sluice::server {
namespace {

bool lists(const std::vector<std::string>& list, std::string_view entry) {
  return std::ranges::find(list, entry) != list.end();
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  const auto same = [](unsigned char given, char lower) { return std::tolower(given) == lower; };
  if (!std::ranges::equal(authorization.substr(0, kScheme.size()), kScheme, same)) return {};
  return authorization.substr(
      std::min(authorization.size(), authorization.find_first_not_of(' ', kScheme.size())));
}

// Anyone can point a name of their own at this machine, and their page would then share our origin. That
// cannot be done with an address or with "localhost".
bool is_own_page(const HttpRequest& request) {
  const std::string_view origin = request.header("origin");
  const std::string_view host = request.header("host");
  const size_t scheme = origin.find("://");
  if (scheme == std::string_view::npos || origin.substr(scheme + 3) != host) return false;
  const std::string_view name = host.substr(0, host.find(':'));
  return host.starts_with('[') || name == "localhost" ||
         name.find_first_not_of("0123456789.") == std::string_view::npos;
}

std::string allowed(const std::vector<std::string>& list, std::string_view asked) {
  return lists(list, "*") ? std::string(asked) : fmt::format("{}", fmt::join(list, ", "));
}

}  // namespace

Access::Access(AccessOptions options) : options_(std::move(options)) { set_keys(options_.api_keys); }

void Access::set_keys(const std::vector<std::string>& keys) {
  const std::lock_guard lock(mutex_);
  keys_.clear();
  for (const std::string& key : keys) keys_.push_back(digest(key));
}

bool Access::has_keys() const {
  const std::lock_guard lock(mutex_);
  return !keys_.empty();
}

Access::Digest Access::digest(std::string_view key) {
  Digest result{};
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), result.data());
  return result;
}

// Digests of one length are compared in full, so the time says nothing about a key.
bool Access::knows(std::string_view key) const {
  const Digest given = digest(key);
  bool known = false;
  const std::lock_guard lock(mutex_);
  for (const Digest& candidate : keys_)
    known |= CRYPTO_memcmp(candidate.data(), given.data(), given.size()) == 0;
  return known && !key.empty();
}

std::string_view Access::known_key(const HttpRequest& request) const {
  for (const std::string_view key :
       {bearer_token(request.header("authorization")), request.header("x-api-key")}) {
    if (knows(key)) return key;
  }
  return {};
}

// Its length is fixed, and its first byte occurs neither in UTF-8 nor at the start of an adapter's salt. So
// no client's salt can pass for another key's.
std::string Access::cache_salt(const HttpRequest& request) const {
  if (!options_.cache_per_key) return {};
  // A key that was withdrawn since its request came in must not fall into a cache that all such keys share.
  const std::string_view known = known_key(request);
  if (known.empty()) throw RequestError("", "the API key has been withdrawn");
  const Digest key = digest(known);
  return "\xFE" + std::string(key.begin(), key.end());
}

std::optional<api::Failure> Access::refusal(const HttpRequest& request) const {
  if (has_keys()) {
    if (!known_key(request).empty()) return std::nullopt;
    return api::Failure{
        401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`"};
  }
  if (request.header("origin").empty() || is_own_page(request) || allows_origin(request)) return std::nullopt;
  return api::Failure{403, fmt::format("a page from {} may not use this server; see --allowed-origins",
                                       api::excerpt(request.header("origin")))};
}

bool Access::is_preflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && !request.header("access-control-request-method").empty();
}

bool Access::allows_origin(const HttpRequest& request) const {
  const std::string_view origin = request.header("origin");
  return !origin.empty() && (lists(options_.allowed_origins, "*") || lists(options_.allowed_origins, origin));
}

void Access::add_cors_headers(const HttpRequest& request, Headers& headers) const {
  if (!allows_origin(request)) return;
  headers.emplace_back("Access-Control-Allow-Origin", request.header("origin"));
  headers.emplace_back("Vary", "Origin");
  if (options_.allow_credentials) headers.emplace_back("Access-Control-Allow-Credentials", "true");
  if (!is_preflight(request)) return;
  headers.emplace_back("Access-Control-Allow-Methods",
                       allowed(options_.allowed_methods, request.header("access-control-request-method")));
  headers.emplace_back("Access-Control-Allow-Headers",
                       allowed(options_.allowed_headers, request.header("access-control-request-headers")));
  headers.emplace_back("Access-Control-Max-Age", "600");
}

}  // namespace sluice::server
