#include "distributed/mpi/tensor_parallel.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "backends/backends.h"
#include "base/available_memory.h"
#include "distributed/mpi/rank.h"
#include "distributed/mpi/runner.h"
#include "executor/sharded_cache.h"

namespace sluice::mpi {
namespace {

double fraction(size_t part, size_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<size_t>(whole, 1));
}

}  // namespace

struct TensorParallelGroup::State {
  TensorParallelConfig config;
  std::shared_ptr<WorkerChannel> channel;
  std::unique_ptr<Backend> local;
  std::vector<Graph> shards;        // rank 0's, of each graph
  std::vector<RankReport> reports;  // by rank

  size_t weight_bytes(size_t graph) const {
    size_t bytes = 0;
    for (const RankReport& report : reports) bytes += report.shards[graph].weight_bytes;
    return bytes;
  }

  std::vector<CacheLayout> rank_layouts(size_t graph) const {
    std::vector<CacheLayout> layouts;
    layouts.reserve(reports.size());
    for (const RankReport& report : reports) layouts.push_back(report.shards[graph].layout);
    return layouts;
  }

  CacheLayout cache_layout(size_t graph) const { return joined_layout(rank_layouts(graph)); }

  // The most that a rank holds of all graphs' weights, or of any pool.
  double largest_fraction(const RankReport& report) const {
    size_t own_weights = 0;
    size_t all_weights = 0;
    double most = 0;
    for (size_t graph = 0; graph < shards.size(); ++graph) {
      own_weights += report.shards[graph].weight_bytes;
      all_weights += weight_bytes(graph);
      most = std::max(most, cache_fraction(report.shards[graph].layout, cache_layout(graph)));
    }
    return std::max(most, fraction(own_weights, all_weights));
  }
};

TensorParallelGroup::TensorParallelGroup(const TensorParallelConfig& config)
    : TensorParallelGroup(config, join_world()) {}

TensorParallelGroup::TensorParallelGroup(const TensorParallelConfig& config,
                                         std::unique_ptr<Communicator> communicator)
    : state_(std::make_unique<State>(State{config, std::make_shared<WorkerChannel>(std::move(communicator)),
                                           make_cpu_backend(config.precision, config.pool)})) {
  Communicator& world = state_->channel->communicator();
  state_->shards = shard_all(config, world, state_->channel->all_reducer());
  state_->reports.push_back(make_report(config, *state_->local, state_->shards));
  const std::string own = identity(config, *state_->local);
  for (int peer = 1; peer < world.ranks(); ++peer) {
    Message handshake = receive_handshake(world, peer, own);
    state_->reports.push_back(take_report(handshake));
  }
}

TensorParallelGroup::~TensorParallelGroup() = default;

std::string TensorParallelGroup::kernels() const {
  return fmt::format("{} kernels on {} ranks", state_->local->kernels(), state_->reports.size());
}

SchedulerHints TensorParallelGroup::hints() const { return state_->local->hints(); }

MemoryProfile TensorParallelGroup::profile(const Graph& graph, const Limits& limits) const {
  const size_t index = graph_index(state_->config, graph);
  MemoryProfile profile{state_->cache_layout(index), state_->weight_bytes(index), SIZE_MAX};
  profile.working_bytes =
      state_->local->profile(state_->shards[index], limits).working_bytes * state_->reports.size();
  for (int rank = 0; const RankReport& report : state_->reports) {
    profile.available_bytes =
        std::min(profile.available_bytes,
                 static_cast<size_t>(report.available_bytes / state_->largest_fraction(report)));
    if (index > 0) continue;  // the log describes the served model, and not its draft model
    const RankReport::Shard& shard = report.shards.front();
    profile.notes.push_back(fmt::format("rank {}: {} threads, {} of weights, {:.1f}% of the layers' weights",
                                        rank++, report.threads, bytes_text(shard.weight_bytes),
                                        100 * shard.layer_fraction));
  }
  return profile;
}

std::unique_ptr<ModelRunner> TensorParallelGroup::compile(const Graph& graph, const Limits& limits) const {
  const size_t index = graph_index(state_->config, graph);
  Graph& shard = state_->shards[index];
  if (shard.nodes().empty()) throw std::logic_error("the ranks have compiled this model already");
  ShardedModel model{
      index, nullptr, graph.nodes().back().width, state_->cache_layout(index), state_->rank_layouts(index),
      limits};
  state_->channel->compile(index, limits, state_->config.timeout_seconds,
                           [&] { model.local = state_->local->compile(std::exchange(shard, {}), limits); });
  return make_sharded_runner(std::move(model), state_->channel, state_->config.pool);
}

}  // namespace sluice::mpi
