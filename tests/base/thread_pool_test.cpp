// The pool of compute threads. `make test-sanitizers` also runs these under TSan.
#include "base/thread_pool.h"

#include <gmock/gmock.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

namespace sluice::test {
namespace {

using testing::ThrowsMessage;

TEST(ThreadPool, RunsEachItemOnceWhetherThreadsSpinOrSleep) {
  ThreadPool pool(4);
  for (int count = 0; count < 300; ++count) {
    if (count % 50 == 0) usleep(5000);
    std::vector<std::atomic<int>> runs(count);
    pool.run(count, {.least = 1 + count % 3}, [&](int first, int end, int worker) {
      for (int item = first; item < end; ++item) runs[item] += worker < 4 ? 1 : 2;
    });
    for (const auto& item : runs) ASSERT_EQ(item, 1);
  }
}

// No worker can steal, since each waits in its first claim until all have made theirs.
TEST(ThreadPool, EachWorkerStartsOnItsOwnRangeAndASlowOneHasHalf) {
  ThreadPool pool(ThreadPlacement{{{.node = 0}, {.node = 0}, {.node = 1}, {.node = 1, .speed = 1}}});
  std::vector<int> starts(4, -1);
  std::latch all_started(4);
  pool.run(70, {}, [&](int first, int, int worker) {
    if (starts[worker] >= 0) return;
    starts[worker] = first;
    all_started.arrive_and_wait();
  });
  EXPECT_THAT(starts, testing::ElementsAre(0, 20, 40, 60));
  ASSERT_EQ(pool.nodes().size(), 2);
  EXPECT_EQ(pool.nodes()[1].speed, 3);
}

TEST(ThreadPool, OthersStealAllThatAStalledWorkerHasNotClaimed) {
  ThreadPool pool(3);
  std::atomic<int> done = 0;
  std::atomic<bool> has_stalled = false;
  pool.run(90, {.most = 1}, [&](int, int, int) {
    if (!has_stalled.exchange(true)) {
      while (done < 89) std::this_thread::yield();
    }
    ++done;
  });
  EXPECT_EQ(done, 90);
}

TEST(ThreadPool, StealsFromItsOwnNodeFirst) {
  std::vector<int> order(8);
  for (int turn = 0; turn < 8; ++turn) order[turn] = range_at_turn(turn, 4, {3, 6}, 8);
  EXPECT_THAT(order, testing::ElementsAre(4, 5, 3, 6, 7, 0, 1, 2));
}

std::vector<int> own_cpus() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

TEST(ThreadPool, PinsWorkersWithinTheMaskAndLeavesTheCallersAlone) {
  const std::vector<int> allowed = own_cpus();
  const int outside = allowed.back() + 1;
  ThreadPool pool(ThreadPlacement{{{{allowed.front()}}, {{allowed.back(), outside}}, {{outside}}}});
  std::vector<std::vector<int>> masks(3);
  std::latch all_started(3);
  pool.run_each(3, [&](int, int worker) {
    masks[worker] = own_cpus();
    all_started.arrive_and_wait();
  });
  EXPECT_THAT(masks, testing::ElementsAre(allowed, std::vector{allowed.back()}, allowed));
}

TEST(ThreadPool, PassesOnAnExceptionAndGoesOn) {
  ThreadPool pool(3);
  const auto fail_at_seven = [](int item, int) {
    if (item == 7) throw std::runtime_error("seven");
  };
  EXPECT_THAT([&] { pool.run_each(20, fail_at_seven); }, ThrowsMessage<std::runtime_error>("seven"));
  EXPECT_NO_THROW(pool.run_each(7, fail_at_seven));
}

TEST(ThreadPool, RunsEachItemOnceForSeveralCallers) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(3);
  for (int caller = 0; caller < 3; ++caller) {
    callers[caller] = std::jthread([&pool, caller] {
      for (int count = 2; count < 200; ++count) {
        std::vector<std::atomic<int>> runs(count);
        const auto job = [&] {
          pool.run_each(count, [&](int item, int) {
            ++runs[item];
            if (caller == 0 && item == 1) throw std::runtime_error("only for the first caller");
          });
        };
        if (caller == 0) {
          EXPECT_THROW(job(), std::runtime_error);
        } else {
          EXPECT_NO_THROW(job());
        }
        for (const auto& item : runs) ASSERT_EQ(item, 1);
      }
    });
  }
}

TEST(ThreadPool, ALongJobIsPreemptedAndThenFinishes) {
  for (const int threads : {1, 3}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> runs(10000);
    std::atomic<int> done = 0;
    std::atomic<bool> step_is_over = false;
    std::jthread encoder([&] {
      const ThreadPool::Lock lock(pool);
      pool.run_each(static_cast<int>(runs.size()), [&](int item, int) {
        if (!step_is_over) usleep(1000);
        ++runs[item];
        ++done;
      });
    });
    while (done == 0) std::this_thread::yield();
    {
      // Were each of these jobs to wait for a time slice, the long job would end first.
      const ThreadPool::Lock lock(pool);
      for (int job = 0; job < 300; ++job) pool.run_each(4, [](int, int) {});
    }
    EXPECT_LT(done, std::ssize(runs)) << threads;
    step_is_over = true;
    encoder.join();
    for (const auto& item : runs) ASSERT_EQ(item, 1);
  }
}

}  // namespace
}  // namespace sluice::test
