#include "hub/progress.h"

#include <unistd.h>

#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace sluice::hub {
namespace {

class ProgressPrinter {
 public:
  void report(const DownloadProgress& progress) {
    const std::lock_guard lock(mutex_);
    if (progress.done == progress.total) {
      open_.erase(progress.file);
      return print(progress);
    }
    open_[progress.file] = progress;
    if (Clock::now() - last_ < std::chrono::milliseconds(is_terminal_ ? 100 : 5000)) return;
    DownloadProgress all{open_.size() == 1 ? progress.file : std::to_string(open_.size()) + " files"};
    for (const auto& [name, file] : open_) {
      all.done += file.done;
      all.total += file.total;
    }
    print(all);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void print(const DownloadProgress& progress) {
    last_ = Clock::now();
    const bool is_done = progress.done == progress.total;
    const bool is_small = progress.total < 1'000'000;
    const auto scaled = [&](uint64_t bytes) { return static_cast<double>(bytes) / (is_small ? 1e3 : 1e6); };
    std::fprintf(stderr, "%sDownloading %s: %.1f of %.1f %s (%.0f%%)%s", is_terminal_ ? "\r\033[K" : "",
                 progress.file.c_str(), scaled(progress.done), scaled(progress.total), is_small ? "kB" : "MB",
                 is_done ? 100 : 100 * scaled(progress.done) / scaled(progress.total),
                 is_terminal_ && !is_done ? "" : "\n");
  }

  const bool is_terminal_ = ::isatty(STDERR_FILENO) == 1;
  std::mutex mutex_;
  std::map<std::string, DownloadProgress> open_;
  Clock::time_point last_;
};

}  // namespace

ProgressHandler print_progress() {
  return [printer = std::make_shared<ProgressPrinter>()](const DownloadProgress& progress) {
    printer->report(progress);
  };
}

void announce_pause(std::chrono::seconds length, const std::string& cause) {
  std::fprintf(stderr, "%sTrying again in %lld s (%s)\n", ::isatty(STDERR_FILENO) == 1 ? "\r\033[K" : "",
               static_cast<long long>(length.count()), cause.c_str());
  std::this_thread::sleep_for(length);
}

}  // namespace sluice::hub
