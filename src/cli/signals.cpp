#include "cli/signals.h"

#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>

namespace sluice::cli {
namespace {

sem_t signalled;
std::atomic<int> stops = 0;
bool ends_with_terminal = false;

bool has_terminal() {
  const int terminal = ::open("/dev/tty", O_RDONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (terminal >= 0) ::close(terminal);
  return terminal >= 0;
}

}  // namespace

void catch_reload_signal() {
  sem_init(&signalled, 0, 0);
  const bool is_under_nohup = std::signal(SIGHUP, [](int) { sem_post(&signalled); }) == SIG_IGN;
  ends_with_terminal = !is_under_nohup && has_terminal();
}

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int) {
      ++stops;
      sem_post(&signalled);
    });
  }
}

Signal await_signal(double seconds) {
  const auto deadline =
      std::chrono::steady_clock::now().time_since_epoch() + std::chrono::duration<double>(seconds);
  const int64_t nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(deadline).count();
  const timespec until{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  while (sem_clockwait(&signalled, CLOCK_MONOTONIC, &until) != 0) {
    if (errno != EINTR) return Signal::kNone;
  }
  if (stops > 0) {
    --stops;
    return Signal::kStop;
  }
  // A terminal that closes sends SIGHUP too, and takes its programs with it.
  if (ends_with_terminal && !has_terminal()) {
    ends_with_terminal = false;
    return Signal::kStop;
  }
  return Signal::kReload;
}

}  // namespace sluice::cli
