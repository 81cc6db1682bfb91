#include "base/thread_pool.h"

#include <sched.h>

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

// Narrows the calling thread's affinity mask, unless that would leave it nothing. Returns what it was.
cpu_set_t bind_to(const std::vector<int>& cpus) {
  cpu_set_t allowed{};
  cpu_set_t chosen{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (const int cpu : cpus) {
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &chosen);
  }
  if (CPU_COUNT(&chosen) > 0) sched_setaffinity(0, sizeof chosen, &chosen);
  return allowed;
}

}  // namespace

int ThreadPool::Counter::wait(int other, bool for_equal) {
  int seen = 0;
  const auto is_over = [&] { return ((seen = value.load()) == other) == for_equal; };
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

ThreadPool::ThreadPool(ThreadPlacement placement)
    : placement_(std::move(placement)),
      size_(static_cast<int>(placement_.threads.size())),
      speeds_before_{0},
      shares_(size_) {
  for (int worker = 0; worker < size_; ++worker) {
    const ThreadPlace& place = placement_.threads[worker];
    if (nodes_.empty() || nodes_.back().id != place.node) nodes_.push_back({place.node, {worker, worker}});
    ++nodes_.back().workers.end;
    nodes_.back().speed += place.speed;
    speeds_before_.push_back(speeds_before_.back() + place.speed);
  }
  for (const Node& node : nodes_) node_workers_.resize(node.workers.end, node.workers);

  try {
    for (int worker = 1; worker < size_; ++worker) {
      threads_.emplace_back([this, worker] {
        bind_to(placement_.threads[worker].cpus);
        for (int seen = jobs_.wait(0, false); !is_stopping_; seen = jobs_.wait(seen, false)) work(worker);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error("cannot start " + std::to_string(size_) + " threads (" + error.what() +
                             "); lower --threads");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  is_stopping_ = true;
  ++jobs_.value;
  jobs_.wake();
  for (std::thread& thread : threads_) thread.join();
}

std::string ThreadPool::summary() const {
  return std::to_string(size_) + " threads" + (placement_.summary.empty() ? "" : " " + placement_.summary);
}

void ThreadPool::record(Recorder* recorder, int threads) {
  recorder_ = recorder;
  size_ = recorder != nullptr ? threads : static_cast<int>(shares_.size());
}

// The caller is moved but not left bound, since the threads that it starts would inherit its mask.
void ThreadPool::move_caller() const {
  const std::vector<int>& cpus = placement_.threads.front().cpus;
  if (cpus.empty() || std::ranges::find(cpus, sched_getcpu()) != cpus.end()) return;
  const cpu_set_t allowed = bind_to(cpus);
  sched_setaffinity(0, sizeof allowed, &allowed);
}

// With one thread there are no workers to share, and each caller computes on its own thread.
ThreadPool::Lock::Lock(ThreadPool& pool) : pool_(nullptr) {
  if (pool.owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) return;
  if (pool.size_ > 1) {
    pool.acquire();
    pool_ = &pool;
  }
  pool.move_caller();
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

void ThreadPool::run_job(const Job& job) {
  if (recorder_ != nullptr) return recorder_->run(job);
  const Lock lock(*this);
  std::exception_ptr failure;
  std::vector<WorkRange> left;
  do {
    if (is_preempted()) {
      release();
      acquire();
    }
    offer(job, left);
    // A preempted job takes back its unclaimed items, and offers them again in its next time slice.
    left = work(0) ? std::vector<WorkRange>() : take_back();
    for (Share& share : shares_) share.unfinished.wait(0, true);
    if (!failure_) continue;
    if (!failure) failure = failure_;
    failure_ = nullptr;
  } while (!left.empty());
  if (failure) std::rethrow_exception(failure);
}

// A worker that is late from the last job may claim as soon as a range is stored.
void ThreadPool::offer(const Job& job, const std::vector<WorkRange>& left) {
  job_ = job;
  least_.store(job.claim.least, std::memory_order_relaxed);
  most_.store(job.claim.most, std::memory_order_relaxed);
  for (int worker = 0; worker < size_; ++worker) {
    const WorkRange range = !left.empty() ? left[worker]
                            : job.is_dealt
                                ? WorkRange::dealt(job.count, worker, size_)
                                : WorkRange::share(job.count, speeds_before_[worker],
                                                   speeds_before_[worker + 1], speeds_before_.back());
    if (range.size() == 0) continue;
    shares_[worker].unfinished.value.store(range.size(), std::memory_order_relaxed);
    shares_[worker].unclaimed.store(range, std::memory_order_release);
  }
  ++jobs_.value;
  jobs_.wake();
}

// Empty if every item had been claimed.
std::vector<WorkRange> ThreadPool::take_back() {
  std::vector<WorkRange> left;
  for (Share& share : shares_) {
    left.push_back(share.unclaimed.exchange({}));
    share.unfinished.value -= left.back().size();
  }
  if (std::ranges::all_of(left, [](WorkRange range) { return range.size() == 0; })) left.clear();
  return left;
}

// False if worker 0 stopped claiming because its time slice has ended. Within a job a range never grows, so
// one pass finds all that is left.
bool ThreadPool::work(int worker) {
  const int workers = static_cast<int>(shares_.size());
  for (int turn = 0; turn < workers; ++turn) {
    const int owner = range_at_turn(turn, worker, node_workers_[worker], workers);
    Share& share = shares_[owner];
    for (WorkRange seen = share.unclaimed; seen.size() > 0; seen = share.unclaimed) {
      WorkRange rest = seen;
      const WorkRange claim = rest.take(
          {least_.load(std::memory_order_relaxed), most_.load(std::memory_order_relaxed)}, owner != worker);
      if (!share.unclaimed.compare_exchange_weak(seen, rest)) continue;
      run_claim(claim, owner, worker);
      if (share.unfinished.value.fetch_sub(claim.size()) == claim.size()) share.unfinished.wake();
      if (worker == 0 && is_preempted()) return false;
    }
  }
  return true;
}

void ThreadPool::run_claim(WorkRange claim, int owner, int worker) {
  const auto call = [&](int first, int end) {
    try {
      job_.call(job_.body, first, end, worker);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
  };
  if (!job_.is_dealt) return call(claim.first, claim.end);
  for (int index = claim.first; index < claim.end; ++index) {
    const int item = index * size_ + owner;
    call(item, item + 1);
  }
}

}  // namespace sluice
