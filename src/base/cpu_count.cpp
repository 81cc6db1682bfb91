#include "base/cpu_count.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <set>
#include <string>
#include <thread>

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Two threads on one core share its vector units, and gain nothing here.
int allowed_cores(const fs::path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return static_cast<int>(std::thread::hardware_concurrency());
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream(root / "sys/devices/system/cpu" / ("cpu" + siblings) / "topology/thread_siblings_list") >>
        siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
}

// Rounded down, since a throttled thread stalls all the others. No quota reads as 0 or -1.
int quota_in_cores(long quota, long period) {
  return quota > 0 && period > 0 ? static_cast<int>(std::min<long>(quota / period, INT_MAX)) : INT_MAX;
}

}  // namespace

int cgroup_quota(const fs::path& root) {
  const fs::path mount = root / "sys/fs/cgroup";
  long quota = 0;
  long period = 0;
  std::ifstream(mount / "cpu/cpu.cfs_quota_us") >> quota;
  std::ifstream(mount / "cpu/cpu.cfs_period_us") >> period;
  int cores = quota_in_cores(quota, period);

  fs::path group;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.starts_with("0::/")) group = line.substr(4);
  }
  for (;; group = group.parent_path()) {
    if (std::ifstream(mount / group / "cpu.max") >> quota >> period)
      cores = std::min(cores, quota_in_cores(quota, period));
    if (!group.has_relative_path()) return cores;
  }
}

int usable_cores(const fs::path& root) {
  return std::max(1, std::min(allowed_cores(root), cgroup_quota(root)));
}

}  // namespace sluice
