#include "base/error_stream.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

namespace sluice {
namespace {

constexpr size_t kMaxBacklogBytes = size_t{1} << 20;
constexpr std::chrono::seconds kPatienceAtExit{1};

std::string plain_notice(std::string_view notice) { return std::string(notice) + "\n"; }

std::atomic<std::string (*)(std::string_view)> notice_format = plain_notice;
std::atomic<uint64_t> all_dropped = 0;

// Returns what is left when the stream has had no room for `timeout` milliseconds. A pipe that polls as
// writable takes PIPE_BUF bytes without blocking. What cannot be written at all is discarded.
std::string_view write_while_ready(std::string_view bytes, int timeout) {
  while (!bytes.empty()) {
    pollfd stream{.fd = STDERR_FILENO, .events = POLLOUT};
    const int ready = ::poll(&stream, 1, timeout);
    if (ready == 0) break;
    const ssize_t written =
        ready < 0 ? -1 : ::write(STDERR_FILENO, bytes.data(), std::min<size_t>(bytes.size(), PIPE_BUF));
    if (written < 0 && errno != EINTR && errno != EAGAIN) return {};
    if (written > 0) bytes.remove_prefix(written);
  }
  return bytes;
}

class ErrorStream {
 public:
  // Never destroyed, since its thread may be waiting for the reader when the process ends.
  static ErrorStream& instance() {
    static ErrorStream* const stream = [] {
      std::atexit([] { instance().wait_until_drained(); });
      return new ErrorStream;
    }();
    return *stream;
  }

  void write(std::string_view line) {
    const std::lock_guard lock(mutex_);
    if (!is_draining_) line = write_while_ready(line, 0);
    if (line.empty()) return;
    if (backlog_.size() >= kMaxBacklogBytes) {
      ++dropped_;
      ++all_dropped;
      return;
    }
    backlog_ += line;
    if (is_draining_) return;
    std::thread([this] { drain(); }).detach();
    is_draining_ = true;
  }

 private:
  void drain() {
    std::unique_lock lock(mutex_);
    while (!backlog_.empty()) {
      std::string bytes = std::exchange(backlog_, {});
      if (const uint64_t count = std::exchange(dropped_, 0))
        bytes += notice_format.load()(std::to_string(count) +
                                      " log lines were dropped, because standard error was not being read");
      lock.unlock();
      write_while_ready(bytes, -1);
      lock.lock();
    }
    is_draining_ = false;
    drained_.notify_all();
  }

  void wait_until_drained() {
    std::unique_lock lock(mutex_);
    drained_.wait_for(lock, kPatienceAtExit, [this] { return !is_draining_; });
  }

  std::mutex mutex_;
  std::condition_variable drained_;
  std::string backlog_;
  bool is_draining_ = false;
  uint64_t dropped_ = 0;  // since the last line that counted them
};

}  // namespace

void write_error_line(std::string_view line) { ErrorStream::instance().write(line); }

uint64_t dropped_error_lines() { return all_dropped; }

void set_notice_format(std::string (*format)(std::string_view notice)) { notice_format = format; }

}  // namespace sluice
