#include "backends/cuda/partition.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/cuda/nccl.h"
#include "executor/sharded_cache.h"
#include "graph/sharding.h"

namespace sluice::cuda {
namespace {

// Of this process's ranks. Throws CannotShard.
std::vector<Shard> shards_of(const Graph& graph, const RunnerOptions& options) {
  const Parallelism& parallelism = options.parallelism;
  const int ranks = parallelism.ranks * parallelism.processes.count;
  if (const std::optional<std::string> problem = nccl_problem()) throw CannotShard(*problem);
  // Each rank routes to experts by its own arithmetic, and they must all choose alike.
  for (size_t index = 0; index < options.devices.size(); ++index) {
    const DeviceInfo& own = options.devices[index]->info();
    const DeviceInfo& first = options.devices[index - index % parallelism.ranks]->info();
    if (own.compute_capability != first.compute_capability)
      throw CannotShard(first.name + " and " + own.name + " are of different architectures");
  }
  if (graph.nodes().back().width < kOutputShardUnit * ranks)
    throw CannotShard("the model has too few outputs for " + std::to_string(ranks) + " ranks");
  std::vector<Shard> shards;
  shards.reserve(parallelism.ranks);
  for (int rank = 0; rank < parallelism.ranks; ++rank) {
    shards.push_back(shard_graph(graph, parallelism.processes.index * parallelism.ranks + rank, ranks, {},
                                 {.expert_parallel = parallelism.expert_parallel, .vocab_parallel = true}));
  }
  return shards;
}

}  // namespace

Partition::Partition(const Graph& graph, const Limits& limits, const RunnerOptions& options)
    : layer_fractions(options.devices.size()) {
  const Parallelism& parallelism = options.parallelism;
  const Processes& processes = parallelism.processes;
  std::vector<Shard> shards;
  try {
    if (parallelism.ranks * processes.count > 1) shards = shards_of(graph, options);
  } catch (const CannotShard& refusal) {
    if (processes.count > 1) throw Unsupported(std::string(refusal.what()) + "; serve it without mpirun");
    why_unsharded = refusal.what();
  }
  const int ranks = std::max<int>(1, shards.size());
  programs.resize(ranks);
  const auto devices_of = [&](int rank) {
    std::vector<DeviceInfo> infos;
    for (size_t stage = 0; device_of(rank, stage) < options.devices.size(); ++stage)
      infos.push_back(options.devices[device_of(rank, stage)]->info());
    return infos;
  };

  // All ranks must end their stages at the same layers. Other processes' memory is not known here.
  std::vector<DeviceInfo> stages = devices_of(0);
  if (processes.count > 1) stages.assign(stages.size(), DeviceInfo(stages.front()));
  const std::vector<int> placed = place_nodes(graph, options.precision, limits.max_context, stages,
                                              shards.empty() && !parallelism.prefers_pipelining);

  const double all_weights = std::max<int64_t>(1, layer_weight_count(graph));
  std::vector<CacheLayout> layouts;
  for (int rank = 0; rank < ranks; ++rank) {
    const Graph& own = shards.empty() ? graph : shards[rank].graph;
    ModelPart part{processes.index * ranks + rank, processes.count * ranks, graph.nodes().back().width,
                   shards.empty() ? placed : shards[rank].origins, parallelism.offload_bytes};
    if (!shards.empty()) {
      for (int& origin : part.node_devices) origin = placed[origin];
    }
    programs[rank] =
        std::make_unique<Program>(own, limits, options.precision, devices_of(rank), std::move(part));
    const Program& program = *programs[rank];
    layouts.push_back(program.cache.whole);
    for (size_t node = 0; const int64_t count : layer_weight_counts(own)) {
      const auto* moe = std::get_if<op::Experts>(&own.nodes()[node].op);
      const double kept =
          moe == nullptr ? 1 : 1 - 1.0 * program.offloaded_experts[node] / moe->experts.size();
      layer_fractions[device_of(rank, program.part.node_devices[node++])] += kept * count / all_weights;
    }
  }
  layout = joined_layout(layouts);
}

}  // namespace sluice::cuda
