// The pool of compute threads. `make test-sanitizers` also runs these under TSan.
#include "base/thread_pool.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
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
