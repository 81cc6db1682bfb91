// A connection that is made again after it fails.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "base/current_error.h"
#include "base/log.h"
#include "engine/clock.h"

namespace sluice::engine {

// A server that refuses at once costs nothing to ask again. One that keeps its caller waiting counts as down
// until it next answers, so that callers can leave it alone.
template <typename Connection>
class Reconnecting {
 public:
  // Both `connect` and the connection's methods throw when the server fails, or is silent for too long.
  using Connect = std::function<std::unique_ptr<Connection>()>;

  // The log says "cannot `purpose`" once for each outage.
  Reconnecting(std::string purpose, Connect connect)
      : purpose_(std::move(purpose)), connect_(std::move(connect)) {}

  // False if it failed. `action` may be called twice. Only one thread at a time may call this.
  bool run(const std::function<void(Connection&)>& action) {
    while (true) {
      const bool is_new = !connection_;
      const double start = steady_seconds();
      try {
        if (is_new) connection_ = connect_();
        action(*connection_);
        if (std::exchange(has_failed_, false)) log::info("can " + purpose_ + " again");
        is_down_ = false;
        return true;
      } catch (...) {
        const bool was_slow = steady_seconds() - start > kQuickFailureSeconds;
        connection_.reset();
        if (!is_new && !was_slow) continue;  // the server may have restarted
        if (!std::exchange(has_failed_, true)) log::warning("cannot " + purpose_ + ": " + current_error());
        failed_at_ = steady_seconds();
        is_down_ = was_slow;
        return false;
      }
    }
  }

  // Any thread may call these two.
  bool is_down() const { return is_down_; }
  bool is_worth_trying() const { return !is_down_ || steady_seconds() - failed_at_ > kRetrySeconds; }

 private:
  static constexpr double kQuickFailureSeconds = 0.5;
  static constexpr double kRetrySeconds = 1;

  const std::string purpose_;
  const Connect connect_;
  std::unique_ptr<Connection> connection_;
  bool has_failed_ = false;
  std::atomic<bool> is_down_ = false;
  std::atomic<double> failed_at_ = 0;
};

}  // namespace sluice::engine
