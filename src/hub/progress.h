// Download progress, on standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

namespace sluice::hub {

struct DownloadProgress {
  std::string file;
  uint64_t done = 0;
  uint64_t total = 0;  // a file's last report has done == total
};
using ProgressHandler = std::function<void(const DownloadProgress&)>;

// One line redrawn on a terminal, or a line now and then in a log.
ProgressHandler print_progress();

// Returns when it is time for the next attempt.
using PauseHandler = std::function<void(std::chrono::seconds length, const std::string& cause)>;

// Prints the cause, and sleeps.
void announce_pause(std::chrono::seconds length, const std::string& cause);

}  // namespace sluice::hub
