// Sleeping threads for work that must stay off the I/O and engine threads.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace sluice {

class WorkerPool {
 public:
  explicit WorkerPool(int threads) { grow(threads); }
  ~WorkerPool() { stop(); }

  // Not at the same time as another `grow`, or `stop`.
  void grow(int threads);
  // Tasks start in order. One that throws is logged.
  void post(std::function<void()> task);
  // Finishes what was posted. Later tasks never run.
  void stop();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace sluice
