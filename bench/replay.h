// Records a step's work items on one core, and replays the pool's schedule of them for many.
#pragma once

#include <algorithm>
#include <cmath>
#include <ctime>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "command.h"

namespace sluice::bench {

struct Machine {
  int cores = 32;
  double barrier_seconds = 3e-6;  // to offer a job to all threads, and to see that they have finished
  double steal_seconds = 2e-7;
  double bytes_per_second = 300e9;  // of all cores together
};

struct RecordedJob {
  struct Item {
    double seconds = 0;
    double bytes = 0;
  };
  WorkClaim claim;
  bool is_dealt = false;
  double seconds_before = 0;  // that the caller works alone
  std::vector<Item> items;

  Item total() const {
    Item sum;
    for (const Item& item : items) sum = {sum.seconds + item.seconds, sum.bytes + item.bytes};
    return sum;
  }
};

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

// With perfect balance, and nothing spent on threads.
inline double ideal_seconds(RecordedJob::Item work, const Machine& machine) {
  return std::max(work.seconds / machine.cores, work.bytes / machine.bytes_per_second);
}

// The jobs of one step. The last has no items.
class Recording final : public ThreadPool::Recorder {
 public:
  template <typename Step>
  Recording(ThreadPool& pool, int cores, const Step& step) {
    pool.record(this, cores);
    last_ = Clock::now();
    step();
    jobs_.push_back({.seconds_before = lap()});
    pool.record(nullptr);
  }

  void run(const ThreadPool::Job& job) override {
    RecordedJob& recorded = jobs_.emplace_back(RecordedJob{job.claim, job.is_dealt, lap()});
    recorded.items.resize(job.count);
    lap();
    for (int item = 0; item < job.count; ++item) {
      const size_t before = bytes;
      job.call(job.body, item, item + 1, 0);
      recorded.items[item] = {lap(), static_cast<double>(bytes - before)};
    }
  }

  // Each time is the median of several runs of one step. An interrupt in one item would otherwise hold up all
  // the replayed cores.
  static Recording median_of(const std::vector<Recording>& runs) {
    Recording result = runs.front();
    const auto size = [](const RecordedJob& job) { return job.items.size(); };
    for (const Recording& run : runs) {
      if (!std::ranges::equal(result.jobs_, run.jobs_, {}, size, size))
        throw std::runtime_error("two runs of one step had different work items");
    }
    const auto over_runs = [&](auto time) {
      std::vector<double> times(runs.size());
      std::ranges::transform(runs, times.begin(), time);
      return median(std::move(times));
    };
    for (size_t job = 0; job < result.jobs_.size(); ++job) {
      RecordedJob& own = result.jobs_[job];
      own.seconds_before = over_runs([&](const Recording& run) { return run.jobs_[job].seconds_before; });
      for (size_t item = 0; item < own.items.size(); ++item)
        own.items[item].seconds =
            over_runs([&](const Recording& run) { return run.jobs_[job].items[item].seconds; });
    }
    return result;
  }

  // What precedes the first job and follows the last, such as the embedding's lookup, is done once a step.
  void scale_ends(double factor) {
    jobs_.front().seconds_before *= factor;
    if (jobs_.size() > 1) jobs_.back().seconds_before *= factor;
  }

  const std::vector<RecordedJob>& jobs() const { return jobs_; }

  double serial_seconds() const {
    double total = 0;
    for (const RecordedJob& job : jobs_) total += job.seconds_before;
    return total;
  }

  double seconds() const {
    double total = serial_seconds();
    for (const RecordedJob& job : jobs_) total += job.total().seconds;
    return total;
  }

 private:
  // It leaves out any time for which the thread was descheduled. Asking for that costs too much for short
  // laps.
  double lap() {
    constexpr double kLongLap = 2e-5;
    const Clock::time_point start = std::exchange(last_, Clock::now());
    const double seconds = std::chrono::duration<double>(last_ - start).count();
    if (seconds < kLongLap) return seconds;
    const double earlier = std::exchange(seconds_away_, seconds_away());
    last_ = Clock::now();
    return std::max(kLongLap, seconds - std::max(0.0, seconds_away_ - earlier));
  }

  static double seconds_away() {
    timespec busy{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &busy);
    return seconds_since({}) - static_cast<double>(busy.tv_sec) - static_cast<double>(busy.tv_nsec) * 1e-9;
  }

  std::vector<RecordedJob> jobs_;
  Clock::time_point last_;
  double seconds_away_ = seconds_away();
};

// From the first claim to the end of the last. While the running claims ask for more than the bandwidth, all
// are slowed alike.
inline double replay_items(const RecordedJob& job, const Machine& machine) {
  struct Core {
    int turn = 0;
    double seconds_left = 0;
    double bytes_per_second = 0;
  };
  const int count = static_cast<int>(job.items.size());
  std::vector<Core> cores(machine.cores);
  std::vector<WorkRange> ranges(machine.cores);
  for (int core = 0; core < machine.cores; ++core) {
    ranges[core] = job.is_dealt ? WorkRange::dealt(count, core, machine.cores)
                                : WorkRange::share(count, core, core + 1, machine.cores);
  }
  const auto claim = [&](int index, int turns) {
    for (Core& core = cores[index]; core.seconds_left <= 0 && core.turn < turns;) {
      const int owner = range_at_turn(core.turn, index, {0, machine.cores}, machine.cores);
      const WorkRange taken = ranges[owner].take(job.claim, owner != index);
      if (taken.size() == 0) {
        ++core.turn;
        continue;
      }
      double bytes = 0;
      core.seconds_left = owner != index ? machine.steal_seconds : 0;
      for (int at = taken.first; at < taken.end; ++at) {
        const RecordedJob::Item& item = job.items[job.is_dealt ? at * machine.cores + owner : at];
        core.seconds_left += item.seconds;
        bytes += item.bytes;
      }
      core.bytes_per_second = bytes / core.seconds_left;
    }
  };

  for (int index = 0; index < machine.cores; ++index) claim(index, 1);
  for (double now = 0;;) {
    double next = INFINITY;
    double demand = 0;
    for (int index = 0; index < machine.cores; ++index) {
      claim(index, machine.cores);
      if (cores[index].seconds_left <= 0) continue;
      next = std::min(next, cores[index].seconds_left);
      demand += cores[index].bytes_per_second;
    }
    if (std::isinf(next)) return now;
    now += next * std::max(1.0, demand / machine.bytes_per_second);
    for (Core& core : cores) core.seconds_left -= next;
  }
}

inline double replay(const std::vector<RecordedJob>& jobs, const Machine& machine) {
  double seconds = 0;
  for (const RecordedJob& job : jobs)
    seconds +=
        job.seconds_before + (job.items.empty() ? 0 : machine.barrier_seconds + replay_items(job, machine));
  return seconds;
}

}  // namespace sluice::bench
