// When to retry a request to the hub.
#pragma once

#include "hub/progress.h"
#include "net/http.h"

namespace sluice::hub {

// The delay that the server requests in its RateLimit or Retry-After header.
std::optional<std::chrono::seconds> retry_after(const net::Response& response);

// Follows huggingface_hub's schedule: 1, 2, 4, 8 and 8 seconds, unless the server names a time.
class Backoff {
 public:
  static constexpr int kDefaultRetries = 5;

  explicit Backoff(PauseHandler pause, int retries = kDefaultRetries)
      : pause_(std::move(pause)), retries_(retries) {}

  // These sleep and return true if another attempt is worth making.
  bool retries_after(const net::Response& response);
  bool retries_after(const net::ConnectionError& error);

  void reset() { failures_ = 0; }

 private:
  bool pause(std::optional<std::chrono::seconds> asked, const std::string& cause);

  PauseHandler pause_;
  int retries_;
  int failures_ = 0;
};

}  // namespace sluice::hub
