// Who may use the server: API keys, and web pages of other origins.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "api/errors.h"
#include "server/http.h"

namespace sluice::server {

struct AccessOptions {
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_origins;  // these three may hold "*"
  std::vector<std::string> allowed_methods = {"*"};
  std::vector<std::string> allowed_headers = {"*"};
  bool allow_credentials = false;
  bool cache_per_key = false;
};

class Access {
 public:
  explicit Access(AccessOptions options);

  // Replaces the keys while requests are being checked.
  void set_keys(const std::vector<std::string>& keys);

  // For a route that is not open to all.
  std::optional<api::Failure> refusal(const HttpRequest& request) const;

  // Goes before the client's own cache salt. Empty unless each key has its own cache.
  std::string cache_salt(const HttpRequest& request) const;

  static bool is_preflight(const HttpRequest& request);
  bool allows_origin(const HttpRequest& request) const;
  void add_cors_headers(const HttpRequest& request, Headers& headers) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest digest(std::string_view key);
  bool has_keys() const;
  bool knows(std::string_view key) const;
  // Empty if the request brings none.
  std::string_view known_key(const HttpRequest& request) const;

  AccessOptions options_;
  mutable std::mutex mutex_;
  std::vector<Digest> keys_;
};

}  // namespace sluice::server
