#include "llm/data_parallel/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "base/cpu_count.h"
#include "distributed/mpi/tensor_parallel.h"
#include "llm/loading/devices.h"

namespace sluice::llm {
namespace {

constexpr int kAllDevices = 1024;

// All that the settings allow, in the order that they give.
std::vector<std::string> gpu_names(EngineArgs args) {
  args.parallel.tensor_parallel_size = kAllDevices;
  args.parallel.pipeline_parallel_size = 1;
  std::vector<std::string> names;
  for (const cuda::DeviceInfo& device : choose_cuda_devices(args)) names.push_back(device.name);
  for (const ggml::DeviceInfo& device : choose_devices(args)) names.push_back(device.name);
  return names;
}

Placements only_one(const EngineArgs& args, int size, std::string name, std::string_view reason) {
  return {{{args.device, std::move(name)}},
          size > 1 ? fmt::format("there is 1 engine rather than {}, because {}", size, reason) : ""};
}

// An engine keeps its GPUs and its cores whatever the number of engines.
Placements on_gpus(const EngineArgs& args, int size, const std::vector<std::string>& names) {
  const int each = world_size(args.parallel);
  const int most = static_cast<int>(names.size()) / each;
  const std::string reason = fmt::format("each takes {} of the {} GPUs", each, names.size());
  const auto joined = [&](size_t first) {
    const size_t count = std::min<size_t>(each, names.size());
    return fmt::format("{}", fmt::join(std::span(names).subspan(first, count), ","));
  };
  if (most <= 1) return only_one(args, size, joined(0), reason);
  if (args.lora.enable_lora)
    return only_one(args, size, joined(0), "LoRA adapters are loaded on one engine's GPUs");

  const ParallelConfig& parallel = args.parallel;
  const int limit = parallel.enable_elastic_ep ? parallel.elastic_ep_max_dp_size.value_or(most) : size;
  const int shares = std::min(most, limit);
  Placements placed;
  if (size > most)
    placed.note = fmt::format("there are {} engines rather than {}, because {}", most, size, reason);
  for (int rank = 0; rank < std::min(size, most); ++rank) {
    Placement& placement = placed.engines.emplace_back(Placement{args.device, joined(rank * each)});
    placement.gpus.assign(names.begin() + rank * each, names.begin() + (rank + 1) * each);
    DeviceConfig& device = placement.device;
    device.cpu_rank = rank;
    device.cpu_ranks = shares;
    device.device_ids.clear();
    // Numbers leave the device "auto" as it is, which may give way to the CPU.
    if (args.device.device.find(',') != std::string::npos) {
      device.device = placement.name;
      continue;
    }
    const std::vector<std::string>& given = args.device.device_ids;
    for (int index = rank * each; index < (rank + 1) * each; ++index)
      device.device_ids.push_back(given.empty() ? std::to_string(index) : given[index]);
  }
  return placed;
}

Placements on_cores(const EngineArgs& args, int size) {
  // With --threads, the operator has said how far the cores are to be shared.
  const int most = args.device.threads > 0 ? INT_MAX : usable_cores();
  const int shares = std::min(most, std::max(size, args.parallel.elastic_ep_max_dp_size.value_or(1)));
  Placements placed;
  if (size > most) {
    placed.note = fmt::format("there are {} engines rather than {}, one for each core; --threads allows more",
                              most, size);
  }
  for (int rank = 0; rank < std::min(size, most); ++rank) {
    Placement& placement = placed.engines.emplace_back(
        Placement{args.device, fmt::format("share {} of {} of the cores and memory", rank + 1, shares)});
    placement.device.cpu_rank = rank;
    placement.device.cpu_ranks = shares;
  }
  return placed;
}

}  // namespace

bool is_data_parallel(const ParallelConfig& config) {
  return config.data_parallel_size > 1 || config.enable_elastic_ep;
}

Placements place_engines(const EngineArgs& args, int size) {
  if (mpi::world_size() > 1) return only_one(args, size, "all ranks", "mpirun's ranks serve one together");
  const std::vector<std::string> gpus = gpu_names(args);
  return gpus.empty() ? on_cores(args, size) : on_gpus(args, size, gpus);
}

}  // namespace sluice::llm
