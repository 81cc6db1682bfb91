#include "llm/loading/parallel_layout.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "distributed/mpi/tensor_parallel.h"
#include "llm/loading/devices.h"
#include "llm/validation/checks.h"
#include "sluice/error.h"

namespace sluice::llm {

// Every process has all the stages, so with fewer ranks than processes it has one rank.
cuda::Parallelism parallelism_of(const EngineArgs& args, size_t gpus) {
  int ranks =
      std::clamp<int>(args.parallel.tensor_parallel_size / mpi::world_size(), 1, std::max<int>(1, gpus));
  while (gpus % ranks != 0) --ranks;
  return {.ranks = ranks,
          .prefers_pipelining = args.parallel.pipeline_parallel_size > 1,
          .expert_parallel = args.parallel.enable_expert_parallel,
          .offload_bytes = static_cast<size_t>(args.device.cpu_offload_gb.value_or(0) * (1 << 30))};
}

std::vector<cuda::DeviceInfo> process_gpus(const EngineArgs& args) {
  const int processes = mpi::world_size();
  const int wanted = world_size(args.parallel);
  const std::string device = normalized_name(args.device.device);
  // The host's processes take its GPUs in order, unless each is told its own.
  const bool are_named = !args.device.device_ids.empty() || (device != "auto" && device != "cuda");
  std::vector<cuda::DeviceInfo> gpus = choose_cuda_devices(args);
  const int each = wanted / processes;
  const int first = are_named && std::ssize(gpus) == each ? 0 : mpi::local_rank() * each;
  const int needed = are_named && std::ssize(gpus) == each ? each : mpi::local_size() * each;
  if (wanted % processes == 0 && std::ssize(gpus) >= needed) {
    if (args.parallel.tensor_parallel_size % processes != 0)
      log::warning(fmt::format(
          "a pipeline stays within one process, so the {} processes are tensor-parallel ranks", processes));
    return {gpus.begin() + first, gpus.begin() + first + each};
  }

  const bool may_use_cpus = device == "auto" || device == "cpu";
  if (wanted % processes != 0 || (may_use_cpus && wanted != processes)) {
    throw ConfigError(fmt::format(
        "mpirun started {0} ranks, but the parallel sizes ask for {1}; give --tensor-parallel-size {0}, "
        "or a multiple of it if each has that many NVIDIA GPUs",
        processes, wanted));
  }
  if (!may_use_cpus) {
    throw ConfigError(
        fmt::format("--device is {}, but ranks run on CPUs or NVIDIA GPUs, and this host has {} of the {} "
                    "GPUs that its ranks need",
                    quote(args.device.device), gpus.size(), needed));
  }
  if (!gpus.empty())
    log::warning(fmt::format("this host's ranks need {} GPUs and it has {}, so they run on the CPU", needed,
                             gpus.size()));
  return {};
}

}  // namespace sluice::llm
