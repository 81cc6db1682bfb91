#include "llm/loading/compute_threads.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "base/cpu_count.h"
#include "base/log.h"
#include "distributed/mpi/tensor_parallel.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

ThreadPlacement placement_for(const DeviceConfig& config) {
  CpuBinding binding = cpu_binding(config);
  // Without lists, it is mpirun that gives each rank its cores.
  if (mpi::local_size() > 1 && binding.has_lists()) {
    binding.rank = mpi::local_rank();
    binding.ranks = mpi::local_size();
  }
  try {
    ThreadPlacement placement = place_threads(read_topology(), binding, cgroup_quota());
    std::ranges::for_each(placement.warnings, log::warning);
    return placement;
  } catch (const std::invalid_argument& error) {
    throw ConfigError(error.what());
  }
}

}  // namespace

CpuBinding cpu_binding(const DeviceConfig& config) {
  return {config.threads,        config.cpu_bind, config.numa_bind, config.numa_bind_nodes,
          config.numa_bind_cpus, config.cpu_rank, config.cpu_ranks};
}

// Idle workers spin, so a second pool on the same cores would take them from the first.
std::shared_ptr<ThreadPool> compute_threads(const DeviceConfig& config) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, std::weak_ptr<ThreadPool>> pools;
  const std::lock_guard lock(mutex);
  std::weak_ptr<ThreadPool>& shared = pools[{config.cpu_rank, config.cpu_ranks}];
  std::shared_ptr<ThreadPool> pool = shared.lock();
  if (!pool) shared = pool = std::make_shared<ThreadPool>(placement_for(config));
  return pool;
}

}  // namespace sluice::llm
