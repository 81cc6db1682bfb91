// The backend's parts that do no arithmetic.
#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>

#include "backend/harness.h"
#include "base/available_memory.h"
#include "base/cpu_count.h"
#include "base/thread_pool.h"

namespace sluice::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Dispatch, TakesTheBestSetAndNamesTheChoicesForAnUnknownOne) {
  EXPECT_EQ(CpuOptions().backend().kernels(), cpu::instruction_sets().front());
  EXPECT_THAT([] { CpuOptions{.instruction_set = "mmx"}.backend(); },
              ThrowsMessage<std::runtime_error>(testing::AllOf(HasSubstr("'mmx'"), HasSubstr("portable"))));
}

class CountsReleases final : public Matrix {
 public:
  CountsReleases() : Matrix(600, 8, {}) {}
  void read_row(int, EncodedRow&) const override {}
  void release_rows(int, int) const override { ++releases; }

  mutable std::atomic<int> releases = 0;
};

TEST(Embedding, KeepsItsPagesWhileServing) {
  const auto table = std::make_shared<CountsReleases>();
  Graph graph;
  graph.add(op::Embed{table});
  Harness(graph, CpuOptions(), {counting(600)}).run(0, 100);
  EXPECT_EQ(table->releases, 0);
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

using AvailableMemory = UsableCores;

TEST_F(AvailableMemory, FollowsTheTightestLimitAndIgnoresThePageCache) {
  put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 4096 kB");
  put("proc/self/cgroup", "0::/outer/inner");
  put("sys/fs/cgroup/outer/inner/memory.max", "max");
  EXPECT_EQ(bytes_text(available_memory(root_)), "4.0 MiB");
  put("sys/fs/cgroup/outer/memory.max", "5000");
  put("sys/fs/cgroup/outer/memory.stat", "file 3000\nanon 1000");
  EXPECT_EQ(available_memory(root_), 4000);
}

TEST(ModelRunner, RefusesABatchThatWouldReachOutsideItsTables) {
  Graph graph;
  const Value x = graph.add(op::Embed{matrix_of(4, 8, [](int, int) { return 1.0F; })});
  const int cache = graph.add_cache({1, 8});
  graph.add(op::KvWrite{cache}, {x, x});
  graph.add(op::Attention{cache}, {x});
  const auto runner = CpuOptions().backend().compile(graph, {2, 1, 1, 64, {2}});
  const auto run = [&](Token token, int position, BlockId block) {
    return runner->run({{token}, {{0, 1, position, {std::vector{block}}}}, {0}}).front();
  };
  EXPECT_THAT([&] { run(4, 0, 0); }, ThrowsMessage<std::out_of_range>("token 4 is not from 0 to 3"));
  EXPECT_THAT([&] { run(0, 0, 2); }, ThrowsMessage<std::out_of_range>("block 2 is not from 0 to 1"));
  EXPECT_THAT([&] { run(0, 32, 0); }, ThrowsMessage<std::out_of_range>(HasSubstr("block table entry 1")));
  EXPECT_THAT([&] { run(0, -1, 0); }, ThrowsMessage<std::out_of_range>(HasSubstr("position -1")));
  const auto expect_refusal = [&](const StepInput& input, const char* message) {
    EXPECT_THAT([&] { runner->run(input); }, ThrowsMessage<std::out_of_range>(message));
  };
  const std::vector<BlockId> table = {0};
  expect_refusal({{0, 0}, {{1, 1, 0, {table}}}}, "first row 1 is not from 0 to 0");
  expect_refusal({{0, 0}, {{0, 1, 0, {table}}}}, "total row count 1 is not from 2 to 2");
  expect_refusal({{0}, {{0, 2, 0, {table}}}}, "row count 2 is not from 0 to 1");
  expect_refusal({{0}, {{0, 1, 0, {table}}}, {1}}, "logit row 1 is not from 0 to 0");
  EXPECT_THROW(runner->write_block(0, 0, {}), std::length_error);
  EXPECT_FLOAT_EQ(run(3, 0, 1), 1);
}

}  // namespace
}  // namespace sluice::test
