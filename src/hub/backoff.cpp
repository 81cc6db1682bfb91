#include "hub/backoff.h"

#include <algorithm>
#include <charconv>

namespace sluice::hub {
namespace {

using std::chrono::seconds;

// Twice the window of the hub's rate limits. A longer wait would look like a hang.
constexpr seconds kMaxDelay{600};

std::optional<seconds> whole_seconds(std::string_view text) {
  uint32_t count = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), count).ec != std::errc()) return std::nullopt;
  return seconds(count);
}

}  // namespace

std::optional<seconds> retry_after(const net::Response& response) {
  std::string limit = response.header("ratelimit");  // "resolvers";r=0;t=55
  std::erase(limit, ' ');
  constexpr std::string_view kNoneLeft = ";r=0;t=";
  if (const size_t at = limit.find(kNoneLeft); response.status == 429 && at != std::string::npos)
    return whole_seconds(limit.substr(at + kNoneLeft.size()));
  return whole_seconds(response.header("retry-after"));
}

bool Backoff::retries_after(const net::Response& response) {
  const bool is_transient = response.status == 408 || response.status == 429 || response.status >= 500;
  return is_transient && pause(retry_after(response), "HTTP " + std::to_string(response.status));
}

bool Backoff::retries_after(const net::ConnectionError& error) { return pause(std::nullopt, error.what()); }

bool Backoff::pause(std::optional<seconds> asked, const std::string& cause) {
  if (failures_ == retries_ || asked.value_or(seconds(0)) > kMaxDelay) return false;
  // The server rounds its figure down.
  pause_(asked ? *asked + seconds(1) : seconds(1 << std::min(failures_, 3)), cause);
  ++failures_;
  return true;
}

}  // namespace sluice::hub
