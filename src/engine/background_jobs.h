// Counts the work that waiting sequences have left to other threads: searches, reads and images.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace sluice::engine {

class BackgroundJobs {
 public:
  // `wake` is called, on any thread, when a job ends. It may be empty.
  explicit BackgroundJobs(std::function<void()> wake) : wake_(std::move(wake)) {}
  ~BackgroundJobs() { wait(); }

  // The job ends when the last copy of the result is destroyed.
  std::shared_ptr<void> start() {
    {
      const std::lock_guard lock(mutex_);
      ++open_;
      has_started_ = true;
    }
    return {this, [this](void* /*same*/) { end(); }};
  }

  // Returns when no job is open, and says whether any has started since the last call.
  bool wait() {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [this] { return open_ == 0; });
    return std::exchange(has_started_, false);
  }

 private:
  void end() {
    if (wake_) wake_();
    const std::lock_guard lock(mutex_);
    --open_;
    ended_.notify_all();
  }

  const std::function<void()> wake_;
  std::mutex mutex_;
  std::condition_variable ended_;
  int open_ = 0;
  bool has_started_ = false;
};

}  // namespace sluice::engine
