// When to repeat a request to the hub.
#pragma once

#include "hub/progress.h"
#include "net/http.h"

namespace sluice::hub {

// How long the server asks to be left alone, by RateLimit or Retry-After.
std::optional<std::chrono::seconds> asked_pause(const net::Response& response);

// Follows huggingface_hub's schedule: 1, 2, 4, 8 and 8 seconds, unless the server names a time.
class Backoff {
 public:
  static constexpr int kUsualRetries = 5;

  explicit Backoff(PauseHandler pause, int retries = kUsualRetries)
      : pause_(std::move(pause)), retries_(retries) {}

  // These pause and return true if another attempt is worth making.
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
