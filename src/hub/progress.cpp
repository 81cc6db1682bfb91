#include "hub/progress.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

namespace sluice::hub {

ProgressHandler print_progress() {
  using Clock = std::chrono::steady_clock;
  const bool is_terminal = ::isatty(STDERR_FILENO) == 1;
  const std::chrono::milliseconds interval(is_terminal ? 100 : 5000);
  return [=, last = Clock::time_point()](const DownloadProgress& progress) mutable {
    const bool is_done = progress.done == progress.total;
    if (!is_done && Clock::now() - last < interval) return;
    last = Clock::now();
    const bool is_small = progress.total < 1'000'000;
    const auto scaled = [&](uint64_t bytes) { return static_cast<double>(bytes) / (is_small ? 1e3 : 1e6); };
    std::fprintf(stderr, "%sDownloading %s: %.1f of %.1f %s (%.0f%%)%s", is_terminal ? "\r\033[K" : "",
                 progress.file.c_str(), scaled(progress.done), scaled(progress.total), is_small ? "kB" : "MB",
                 is_done ? 100 : 100 * scaled(progress.done) / scaled(progress.total),
                 is_terminal && !is_done ? "" : "\n");
  };
}

void announce_pause(std::chrono::seconds length, const std::string& cause) {
  std::fprintf(stderr, "%sTrying again in %lld s (%s)\n", ::isatty(STDERR_FILENO) == 1 ? "\r\033[K" : "",
               static_cast<long long>(length.count()), cause.c_str());
  std::this_thread::sleep_for(length);
}

}  // namespace sluice::hub
