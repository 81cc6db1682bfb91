// Requests to the hub, several at a time.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace sluice::hub {

// Calls `work` with each index below `count`, in order, on up to `threads` threads. After an exception no
// more calls begin, and it is rethrown once the others have ended.
inline void for_each_in_parallel(size_t count, size_t threads, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = std::min(count, threads);
  const auto run = [&](size_t first) {
    try {
      for (size_t index = first; index < count; index = next++) work(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> running(next);
  for (size_t i = 0; i < running.size(); ++i) running[i] = std::async(std::launch::async, run, i);
  for (std::future<void>& thread : running) thread.get();
}

}  // namespace sluice::hub
