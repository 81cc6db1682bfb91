// The process's compute threads. They run one parallel loop at a time, with its caller as worker 0.
#pragma once

#include <atomic>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace sluice {

// A job ends when its items are done. There is no barrier, so a descheduled thread delays only the items that
// it has claimed.
//
// Any thread but the pool's own may call it. Callers are served first come, first served, and while another
// waits, each has the pool for one time slice. So encoding an image slows decoding, but does not stop it.
class ThreadPool {
 public:
  // How many items a thread claims at once. Between these bounds, claims shrink as the job nears its end.
  struct Claim {
    int least = 1;
    int most = INT_MAX;
  };

  // Keeps the pool between the jobs of one step, so that a step of many short jobs does not queue for each.
  // The holder is still preempted when its time slice ends. Locks may nest.
  class Lock {
   public:
    explicit Lock(ThreadPool& pool);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    ThreadPool* pool_;  // null if there is nothing to release
  };

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }

  // Calls body(first, end, worker) over [0, count), where `worker` is below size(). Once all is done,
  // rethrows the first exception, if any.
  template <typename Body>
  void run(int count, Claim claim, const Body& body) {
    if (count <= 0) return;
    if (size_ == 1 || count <= claim.least) return body(0, count, 0);
    const auto call = [](const void* erased, int first, int end, int worker) {
      (*static_cast<const Body*>(erased))(first, end, worker);
    };
    run_job({call, &body, count}, claim);
  }

  // Calls body(item, worker), claiming one item at a time, in order.
  template <typename Body>
  void run_each(int count, const Body& body) {
    run(count, {.most = 1}, [&](int first, int end, int worker) {
      for (int item = first; item < end; ++item) body(item, worker);
    });
  }

 private:
  struct Job {
    void (*call)(const void* body, int first, int end, int worker) = nullptr;
    const void* body = nullptr;
    int count = 0;
  };

  // A number that threads wait on: they spin for a while, and then sleep. It has a cache line to itself.
  class alignas(64) Counter {
   public:
    // Returns the first value seen that is zero, or that is not, as asked.
    int wait(bool for_zero);
    void wake();

    std::atomic<int> value = 0;

   private:
    std::atomic<int> sleepers_ = 0;
  };

  void run_job(const Job& job, Claim claim);
  bool work(int worker);
  void acquire();
  void release();
  bool is_preempted() const;
  void stop();

  Counter unclaimed_;  // negative tells the threads to leave
  Counter unfinished_;
  Job job_;  // read only by a thread that holds a claim, so it cannot change meanwhile
  std::atomic<int> least_ = 1;
  std::atomic<int> most_ = 1;
  int size_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;

  // A ticket lock. With a single caller, a job only reads `owner_` and `waiting_`, which stay in its cache.
  alignas(64) std::atomic<std::thread::id> owner_;
  std::atomic<int> waiting_ = 0;
  std::chrono::steady_clock::time_point slice_end_;  // only for the owner
  std::mutex queue_mutex_;
  std::condition_variable queue_moved_;
  uint64_t next_ticket_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace sluice
