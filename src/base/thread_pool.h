// The process's compute threads. They run one parallel loop at a time, with its caller as worker 0.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/thread_placement.h"
#include "base/work_range.h"

namespace sluice {

// Each worker has a static range of a job's items, and steals from the others' when its own is done. A job
// ends when its items are done. There is no barrier, so a descheduled thread delays only the items that it
// has claimed.
//
// Any thread but the pool's own may call it. Callers are served first come, first served, and while another
// waits, each has the pool for one time slice. So encoding an image slows decoding, but does not stop it.
class ThreadPool {
 public:
  using Claim = WorkClaim;

  struct Job {
    void (*call)(const void* body, int first, int end, int worker) = nullptr;
    const void* body = nullptr;
    int count = 0;
    Claim claim;
    bool is_dealt = false;  // see WorkRange::dealt
  };

  // The workers of one NUMA node. Their ranges adjoin, and make up `speed` parts of a job.
  struct Node {
    int id = kAnyNode;
    WorkRange workers;
    int speed = 0;
  };

  // Runs jobs in the workers' place, to time their items.
  class Recorder {
   public:
    virtual ~Recorder() = default;
    virtual void run(const Job& job) = 0;

    size_t bytes = 0;  // a running total of count_bytes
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

  // Threads are bound only to CPUs of the caller's affinity mask.
  explicit ThreadPool(ThreadPlacement placement);
  explicit ThreadPool(int threads) : ThreadPool(ThreadPlacement{std::vector<ThreadPlace>(threads)}) {}
  ~ThreadPool();

  int size() const { return size_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  // For the log: "16 threads pinned to CPUs 0-15".
  std::string summary() const;

  // Calls body(first, end, worker) over [0, count), where `worker` is below size(). Unless it is slowed, a
  // worker gets the same part of every job. Once all is done, rethrows the first exception, if any.
  template <typename Body>
  void run(int count, Claim claim, const Body& body) {
    run_erased(count, claim, false, body);
  }

  // Calls body(item, worker). Items are dealt out in turn, so the first ones start first.
  template <typename Body>
  void run_each(int count, const Body& body) {
    run_erased(count, {.most = 1}, true, [&](int first, int end, int worker) {
      for (int item = first; item < end; ++item) body(item, worker);
    });
  }

  // For benchmarks, while no job runs: size() becomes `threads`, and `recorder` gets the jobs. Null undoes
  // it. A model must have been compiled at the largest size.
  void record(Recorder* recorder, int threads = 0);
  // An item says how much it streams from memory.
  void count_bytes(size_t bytes) const {
    if (recorder_ != nullptr) recorder_->bytes += bytes;
  }

 private:
  // Some CPUs fetch cache lines in pairs.
  static constexpr size_t kApart = 128;

  // A number that threads wait on: they spin for a while, and then sleep.
  class Counter {
   public:
    // Returns the first value seen that equals `other`, or that does not, as asked.
    int wait(int other, bool for_equal);
    void wake();

    std::atomic<int> value = 0;

   private:
    std::atomic<int> sleepers_ = 0;
  };

  // No cache line is written by all the workers: this one is its owner's until another steals.
  struct alignas(kApart) Share {
    std::atomic<WorkRange> unclaimed;
    Counter unfinished;
  };

  template <typename Body>
  void run_erased(int count, Claim claim, bool is_dealt, const Body& body) {
    if (count <= 0) return;
    if (size_ == 1 || count <= claim.least) return body(0, count, 0);
    const auto call = [](const void* erased, int first, int end, int worker) {
      (*static_cast<const Body*>(erased))(first, end, worker);
    };
    run_job({call, &body, count, claim, is_dealt});
  }

  void run_job(const Job& job);
  void offer(const Job& job, const std::vector<WorkRange>& left);
  std::vector<WorkRange> take_back();
  bool work(int worker);
  void run_claim(WorkRange claim, int owner, int worker);
  void acquire();
  void release();
  bool is_preempted() const;
  void move_caller() const;
  void stop();

  ThreadPlacement placement_;
  int size_;
  std::vector<Node> nodes_;
  std::vector<int> speeds_before_;       // for each worker, and then the total
  std::vector<WorkRange> node_workers_;  // for each worker
  std::vector<Share> shares_;
  Recorder* recorder_ = nullptr;
  std::vector<std::thread> threads_;

  alignas(kApart) Counter jobs_;  // that have been offered
  Job job_;                       // read only by a thread that holds a claim, so it cannot change meanwhile
  std::atomic<int> least_ = 1;
  std::atomic<int> most_ = 1;
  std::atomic<bool> is_stopping_ = false;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;

  // A ticket lock. With a single caller, a job only reads `owner_` and `waiting_`, which stay in its cache.
  alignas(kApart) std::atomic<std::thread::id> owner_;
  std::atomic<int> waiting_ = 0;
  std::chrono::steady_clock::time_point slice_end_;  // only for the owner
  std::mutex queue_mutex_;
  std::condition_variable queue_moved_;
  uint64_t next_ticket_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace sluice
