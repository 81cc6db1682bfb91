#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace sluice {
namespace {

// Most waits inside a step end within these spins, which take some microseconds.
constexpr int kSpins = 256;
// Then the core is offered to other threads, for long enough to cover the scheduling between two steps.
constexpr std::chrono::microseconds kYieldTime{1500};

// A decode step may wait this long for its forward pass, and again for sampling. Switching callers costs far
// less.
constexpr std::chrono::milliseconds kTimeSlice{20};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

int ThreadPool::Counter::wait(bool for_zero) {
  int seen = 0;
  const auto is_over = [&] { return ((seen = value.load()) == 0) == for_zero; };
  for (int spin = 0; spin < kSpins; ++spin, relax()) {
    if (is_over()) return seen;
  }
  const auto deadline = std::chrono::steady_clock::now() + kYieldTime;
  for (; std::chrono::steady_clock::now() < deadline; std::this_thread::yield()) {
    if (is_over()) return seen;
  }
  ++sleepers_;
  while (!is_over()) value.wait(seen);
  --sleepers_;
  return seen;
}

void ThreadPool::Counter::wake() {
  if (sleepers_ > 0) value.notify_all();
}

ThreadPool::ThreadPool(int threads) : size_(threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) {
      threads_.emplace_back([this, worker] {
        while (unclaimed_.wait(false) > 0) work(worker);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error("cannot start " + std::to_string(threads) + " threads (" + error.what() +
                             "); lower --threads");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  unclaimed_.value = -1;
  unclaimed_.wake();
  for (std::thread& thread : threads_) thread.join();
}

// With one thread there are no workers to share, and each caller computes on its own thread.
ThreadPool::Lock::Lock(ThreadPool& pool)
    : pool_(pool.size_ == 1 || pool.owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()
                ? nullptr
                : &pool) {
  if (pool_ != nullptr) pool_->acquire();
}

ThreadPool::Lock::~Lock() {
  if (pool_ != nullptr) pool_->release();
}

void ThreadPool::acquire() {
  std::unique_lock lock(queue_mutex_);
  const uint64_t ticket = next_ticket_++;
  ++waiting_;
  queue_moved_.wait(lock, [&] { return serving_ == ticket; });
  --waiting_;
  owner_ = std::this_thread::get_id();
  slice_end_ = std::chrono::steady_clock::now() + kTimeSlice;
}

void ThreadPool::release() {
  const std::lock_guard lock(queue_mutex_);
  owner_ = std::thread::id();
  ++serving_;
  queue_moved_.notify_all();
}

bool ThreadPool::is_preempted() const {
  return waiting_.load(std::memory_order_relaxed) > 0 && std::chrono::steady_clock::now() >= slice_end_;
}

void ThreadPool::run_job(const Job& job, Claim claim) {
  const Lock lock(*this);
  std::exception_ptr failure;
  for (int left = job.count; left > 0;) {
    if (is_preempted()) {
      release();
      acquire();
    }
    job_ = job;
    least_.store(claim.least, std::memory_order_relaxed);
    most_.store(claim.most, std::memory_order_relaxed);
    unfinished_.value.store(left, std::memory_order_relaxed);
    unclaimed_.value = left;
    unclaimed_.wake();
    // A preempted job takes back its unclaimed items, and offers them again in its next time slice.
    left = work(0) ? 0 : unclaimed_.value.exchange(0);
    if (left > 0) unfinished_.value -= left;
    unfinished_.wait(true);
    if (!failure_) continue;
    if (!failure) failure = failure_;
    failure_ = nullptr;
  }
  if (failure) std::rethrow_exception(failure);
}

// False if worker 0 stopped claiming because its time slice has ended.
bool ThreadPool::work(int worker) {
  for (int left = unclaimed_.value; left > 0; left = unclaimed_.value) {
    const int share = std::min(left / (2 * size_), most_.load(std::memory_order_relaxed));
    const int claim = std::min(left, std::max(share, least_.load(std::memory_order_relaxed)));
    if (!unclaimed_.value.compare_exchange_weak(left, left - claim)) continue;
    try {
      const int first = job_.count - left;
      job_.call(job_.body, first, first + claim, worker);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    if (unfinished_.value.fetch_sub(claim) == claim) unfinished_.wake();
    if (worker == 0 && is_preempted()) return false;
  }
  return true;
}

}  // namespace sluice
