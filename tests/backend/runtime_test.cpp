// The backend's parts that do no arithmetic.
#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>

#include "backend/harness.h"
#include "base/cpu_count.h"
#include "base/thread_pool.h"

namespace sluice::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Dispatch, TakesTheBestSetAndNamesTheChoicesForAnUnknownOne) {
  EXPECT_EQ(cpu::Backend({}).options().instruction_set, cpu::instruction_sets().front());
  EXPECT_THAT([] { cpu::Backend({.instruction_set = "mmx"}); },
              ThrowsMessage<std::runtime_error>(testing::AllOf(HasSubstr("'mmx'"), HasSubstr("portable"))));
}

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

class UsableCores : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void put(const std::string& file, const std::string& text) {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text << '\n';
  }

  std::filesystem::path root_ = testing::TempDir() + "sluice-cores-" + std::to_string(getpid());
  int allowed_ = usable_cores(root_);
};

TEST_F(UsableCores, FollowTheTightestQuotaAboveTheProcess) {
  put("proc/self/cgroup", "0::/outer/inner");
  put("sys/fs/cgroup/outer/inner/cpu.max", "max 100000");
  EXPECT_EQ(usable_cores(root_), allowed_);
  put("sys/fs/cgroup/outer/cpu.max", "150000 100000");
  EXPECT_EQ(usable_cores(root_), 1);
}

TEST_F(UsableCores, FollowAVersionOneQuota) {
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(usable_cores(root_), allowed_);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "20000");
  EXPECT_EQ(usable_cores(root_), 1);
}

TEST_F(UsableCores, CountSiblingsOnce) {
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    put("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list", "0-1023");
  }
  EXPECT_EQ(usable_cores(root_), 1);
}

TEST(ModelRunner, RefusesABatchThatWouldReachOutsideItsTables) {
  Graph graph;
  const Value x = graph.add(op::Embed{matrix_of(4, 8, [](int, int) { return 1.0F; })});
  const int cache = graph.add_cache({1, 8});
  graph.add(op::KvWrite{cache}, {x, x});
  graph.add(op::Attention{cache}, {x});
  const auto program = cpu::Backend({}).compile(graph, {2, 1, 1, 64, {2}});
  const auto run = [&](Token token, int position, BlockId page) {
    return program->run({{token}, {{0, 1, position, {{page}}}}, {0}}).front();
  };
  EXPECT_THAT([&] { run(4, 0, 0); }, ThrowsMessage<std::out_of_range>("token 4 is not from 0 to 3"));
  EXPECT_THAT([&] { run(0, 0, 2); }, ThrowsMessage<std::out_of_range>("page 2 is not from 0 to 1"));
  EXPECT_THAT([&] { run(0, 32, 0); }, ThrowsMessage<std::out_of_range>(HasSubstr("page table entry 1")));
  EXPECT_FLOAT_EQ(run(3, 0, 1), 1);
}

}  // namespace
}  // namespace sluice::test
