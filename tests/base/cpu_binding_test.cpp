// Thread placement, on machines that hwloc makes up.
#include "base/cpu_binding.h"

#include <gmock/gmock.h>
#include <hwloc.h>
#include <sched.h>

#include <cstdlib>
#include <map>
#include <set>
#include <thread>

#include "support/temporary_folder.h"

namespace sluice::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;
using testing::SizeIs;
using testing::ThrowsMessage;
using Cpus = std::vector<int>;

Topology described(const char* variable, const std::string& value) {
  setenv(variable, value.c_str(), 1);
  Topology topology = read_topology();
  unsetenv(variable);
  return topology;
}

Topology synthetic(const std::string& description) { return described("HWLOC_SYNTHETIC", description); }

// 64 cores in 8 nodes. Core `c` has the CPUs 2c and 2c + 1.
Topology server() { return synthetic("package:2 group:4 [numa] l3:1 core:8 pu:2"); }

// One CPU for each core. Each kind is a list of CPUs, and what the system says of them.
Topology hybrid(int cores, const std::map<std::string, std::pair<std::string, std::string>>& kinds) {
  hwloc_topology_t topology = nullptr;
  hwloc_topology_init(&topology);
  hwloc_topology_set_synthetic(topology, ("core:" + std::to_string(cores) + " pu:1").c_str());
  hwloc_topology_load(topology);
  hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
  for (auto [list, fact] : kinds) {
    hwloc_info_s info{fact.first.data(), fact.second.data()};
    hwloc_bitmap_list_sscanf(cpus, list.c_str());
    hwloc_cpukinds_register(topology, cpus, -1, 1, &info, 0);
  }
  const TemporaryFolder folder;
  hwloc_topology_export_xml(topology, (folder.path() / "machine.xml").c_str(), 0);
  hwloc_bitmap_free(cpus);
  hwloc_topology_destroy(topology);
  return described("HWLOC_XMLFILE", folder.path() / "machine.xml");
}

std::map<int, int> threads_by_node(const ThreadPlacement& placement) {
  std::map<int, int> counts;
  for (const ThreadPlace& place : placement.threads) ++counts[place.node];
  return counts;
}

TEST(CpuBinding, PinsOneThreadToEachPhysicalCore) {
  const ThreadPlacement placement = place_threads(server(), {});
  ASSERT_THAT(placement.threads, SizeIs(64));
  EXPECT_EQ(placement.threads[0], (ThreadPlace{{}, 0}));
  for (int core = 1; core < 64; ++core)
    EXPECT_EQ(placement.threads[core], (ThreadPlace{{2 * core, 2 * core + 1}, core / 8}));
  EXPECT_EQ(placement.summary, "pinned to CPUs 0-127 of NUMA nodes 0-7");
}

TEST(CpuBinding, LeavesMemoryAloneOnOneNode) {
  const ThreadPlacement placement = place_threads(synthetic("core:8 pu:2"), {});
  EXPECT_EQ(placement.threads.back(), (ThreadPlace{{14, 15}, kAnyNode}));
}

TEST(CpuBinding, DoesNotPinWhereTwoServersWouldChooseTheSameCores) {
  EXPECT_THAT(place_threads(server(), {.threads = 8}).threads, AllOf(SizeIs(8), Each(ThreadPlace{})));
  EXPECT_THAT(place_threads(server(), {}, 6).threads, AllOf(SizeIs(6), Each(ThreadPlace{})));
  EXPECT_THAT(place_threads(server(), {}, 0).threads, ElementsAre(ThreadPlace{}));
  EXPECT_THAT(place_threads(synthetic("core:2 pu:1"), {}).threads, AllOf(SizeIs(2), Each(ThreadPlace{})));
  EXPECT_THAT(place_threads(server(), {.cpu_bind = "NoBind"}).threads,
              AllOf(SizeIs(64), Each(ThreadPlace{})));
}

TEST(CpuBinding, SpreadsHalfOfTheCoresEvenlyOverTheNodes) {
  const ThreadPlacement placement = place_threads(server(), {}, 32);
  EXPECT_THAT(threads_by_node(placement), AllOf(SizeIs(8), Each(Pair(testing::_, 4))));
  EXPECT_THAT(placement.threads.back().cpus, AllOf(SizeIs(16), Each(testing::Ge(112))));
}

TEST(CpuBinding, NumaBindTurnsNodesOnAndOff) {
  EXPECT_THAT(threads_by_node(place_threads(server(), {.threads = 8, .numa_bind = true})), SizeIs(8));
  EXPECT_THAT(threads_by_node(place_threads(server(), {.numa_bind = false})),
              ElementsAre(Pair(kAnyNode, 64)));
}

TEST(CpuBinding, RanksGetDisjointSharesOfTheCoresAndTheQuota) {
  for (const int ranks : {2, 3, 8}) {
    std::multiset<int> cpus;
    for (int rank = 0; rank < ranks; ++rank) {
      for (const ThreadPlace& place : place_threads(server(), {.rank = rank, .ranks = ranks}).threads)
        cpus.insert(place.cpus.begin(), place.cpus.end());
    }
    EXPECT_THAT(cpus, SizeIs(128));
    EXPECT_THAT(std::set(cpus.begin(), cpus.end()), SizeIs(128));
  }
  EXPECT_THAT(threads_by_node(place_threads(server(), {.rank = 1, .ranks = 4}, 16)),
              ElementsAre(Pair(2, 2), Pair(3, 2)));
  EXPECT_THAT(place_threads(synthetic("core:2 pu:1"), {.rank = 2, .ranks = 3}).threads, SizeIs(1));
}

TEST(CpuBinding, AListGivesEachRankAThreadForEachCpu) {
  const auto place = [](int rank, int ranks) {
    return place_threads(server(), {.cpu_bind = "0-1, 4|17,16", .rank = rank, .ranks = ranks}).threads;
  };
  EXPECT_THAT(place(0, 2), ElementsAre(ThreadPlace{{0}, 0}, ThreadPlace{{1}, 0}, ThreadPlace{{4}, 0}));
  EXPECT_THAT(place(1, 2), ElementsAre(ThreadPlace{{16}, 1}, ThreadPlace{{17}, 1}));
  EXPECT_THAT(place(0, 1), SizeIs(5));
  EXPECT_THAT([&] { place(0, 3); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("each of 3 ranks, but has 2")));
}

TEST(CpuBinding, RanksOnOneNodeDivideIt) {
  const auto summary = [](int rank) {
    return place_threads(server(), {.numa_bind_nodes = {1, 1, 5}, .rank = rank, .ranks = 3}).summary;
  };
  EXPECT_EQ(summary(0), "pinned to CPUs 16-23 of NUMA nodes 1");
  EXPECT_EQ(summary(1), "pinned to CPUs 24-31 of NUMA nodes 1");
  EXPECT_EQ(summary(2), "pinned to CPUs 80-95 of NUMA nodes 5");
  EXPECT_THAT(place_threads(server(), {.numa_bind_cpus = {"16-19"}}).threads,
              ElementsAre(ThreadPlace{{16, 17}, 1}, ThreadPlace{{18, 19}, 1}));
}

TEST(CpuBinding, NamesWhatIsWrongWithAList) {
  for (const char* list : {"", "3-1", "0-", "a", "1,,2", "-1", "0-99999", "1|", "0-1-2", "99999999999"}) {
    EXPECT_THAT([&] { CpuBinding{.cpu_bind = list}.check(); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("VLLM_CPU_OMP_THREADS_BIND")))
        << list;
  }
  EXPECT_THAT([] { place_threads(server(), {.numa_bind_nodes = {8}}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("nodes 8, but this process may use only 0-7")));
  EXPECT_THAT(place_threads(server(), {.cpu_bind = "126-130"}).warnings,
              ElementsAre(HasSubstr("CPUs 128-130")));
  const CpuBinding contradictory{.numa_bind = false, .numa_bind_nodes = {0}};
  EXPECT_THROW(contradictory.check(), std::invalid_argument);
}

TEST(CpuBinding, UsesSlowCoresOnlyWhenNeededAndGivesThemLess) {
  const Topology desktop =
      hybrid(12, {{"0-3", {"CoreType", "IntelCore"}}, {"4-11", {"CoreType", "IntelAtom"}}});
  EXPECT_EQ(place_threads(desktop, {}).summary, "pinned to CPUs 0-3");
  EXPECT_EQ(place_threads(desktop, {.threads = 6}).threads.back(), (ThreadPlace{{5}, kAnyNode, 1}));

  const Topology phone = hybrid(8, {{"0-5", {"LinuxCapacity", "400"}}, {"6-7", {"LinuxCapacity", "1024"}}});
  const std::vector<ThreadPlace> threads = place_threads(phone, {}).threads;
  ASSERT_THAT(threads, SizeIs(8));
  EXPECT_EQ(threads[5].speed, 1);
  EXPECT_EQ(threads[6].speed, 2);
}

TEST(CpuBinding, FavouredCoresDoNotMakeTheOthersSlow) {
  const Topology topology =
      hybrid(8, {{"0-3", {"FrequencyMaxMHz", "5400"}}, {"4-7", {"FrequencyMaxMHz", "5100"}}});
  EXPECT_EQ(place_threads(topology, {}).summary, "pinned to CPUs 0-7");
}

TEST(CpuBinding, TheRealTopologyHasOnlyWhatTheMaskAllows) {
  std::jthread([] {
    const int cpu = read_topology().cores.back().cpus.back();
    cpu_set_t mask{};
    CPU_SET(cpu, &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    EXPECT_THAT(read_topology().cores, ElementsAre(testing::Field(&Core::cpus, Cpus{cpu})));
  }).join();
}

}  // namespace
}  // namespace sluice::test
