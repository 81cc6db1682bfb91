#include "distributed/mpi/rank.h"

#include <algorithm>

#include <fmt/core.h>
#include <charconv>
#include <cstdlib>
#include "backends/cuda/backend.h"
#include "base/available_memory.h"
#include "base/log.h"
#include "graph/sharding.h"

namespace sluice::mpi {

namespace {

int mpirun_variable(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  const std::string_view text = value != nullptr ? value : "";
  std::from_chars(text.begin(), text.end(), otherwise);
  return otherwise;
}

}  // namespace

int world_rank() { return mpirun_variable("OMPI_COMM_WORLD_RANK", 0); }
int world_size() { return mpirun_variable("OMPI_COMM_WORLD_SIZE", 1); }
int local_rank() { return mpirun_variable("OMPI_COMM_WORLD_LOCAL_RANK", 0); }
int local_size() { return std::max(1, mpirun_variable("OMPI_COMM_WORLD_LOCAL_SIZE", 1)); }

std::unique_ptr<Communicator> join_world() {
  return open_mpi_communicator([](const std::string& reason) {
    log::error(fmt::format("{}, so rank {} stops, and the server with it", reason, world_rank()));
    std::_Exit(EXIT_FAILURE);
  });
}

std::vector<Graph> shard_all(const TensorParallelConfig& config, const Communicator& communicator,
                             AllReducer& all_reducer) {
  const op::AllReduce all_reduce{[&all_reducer](std::span<float> values) { all_reducer.sum(values); }};
  std::vector<Graph> shards;
  shards.reserve(config.graphs.size());
  try {
    for (const Graph* graph : config.graphs) {
      shards.push_back(shard_graph(*graph, communicator.rank(), communicator.ranks(), all_reduce,
                                   {.expert_parallel = config.parallelism.expert_parallel})
                           .graph);
    }
  } catch (const CannotShard& refusal) {
    throw std::runtime_error(fmt::format("{}; serve it without mpirun", refusal.what()));
  }
  return shards;
}

std::unique_ptr<Backend> gpu_backend(const TensorParallelConfig& config, const Communicator& communicator,
                                     AllReducer& all_reducer) {
  cuda::Parallelism parallelism = config.parallelism;
  parallelism.processes = {communicator.rank(), communicator.ranks(),
                           [&all_reducer](std::span<float> values) { all_reducer.sum(values); },
                           config.timeout_seconds};
  return cuda::make_backend(config.precision, config.pool, config.gpus, parallelism);
}

size_t graph_index(const TensorParallelConfig& config, const Graph& graph) {
  const auto found = std::ranges::find(config.graphs, &graph);
  if (found == config.graphs.end())
    throw Unsupported("the worker ranks have not loaded this model; serve it without mpirun");
  return found - config.graphs.begin();
}

// Each rank routes to experts by its own arithmetic, and they must all choose alike.
std::string identity(const TensorParallelConfig& config, const Backend& local) {
  std::string text = fmt::format("sluice {} with {} kernels", config.version, local.kernels());
  if (config.precision.float32) text += " in float32";
  if (config.precision.fp8_cache)
    text += config.precision.prefer_int8_cache ? ", an int8 cache" : ", an fp8 cache";
  if (config.parallelism.expert_parallel) text += ", whole experts";
  // The profile of GPUs is of their own shards, and so differs among processes.
  for (const Graph* graph : config.graphs) {
    text += config.gpus.empty() ? fmt::format(", a model of {} ops and {} bytes", graph->nodes().size(),
                                              local.profile(*graph, {}).weight_bytes)
                                : fmt::format(", a model of {} ops and {} weights, quantized to {} bits",
                                              graph->nodes().size(), layer_weight_count(*graph),
                                              config.precision.quantization_bits);
  }
  return text;
}

Message receive_handshake(Communicator& communicator, int peer, const std::string& own) {
  Message handshake = Message::receive(communicator, peer);
  std::string other;
  handshake.take_list(other);
  if (other != own) {
    throw std::runtime_error(fmt::format(
        "rank {} has {}, but rank 0 has {}; give all the same program, model, flags and SLUICE_CPU_ISA", peer,
        other, own));
  }
  return handshake;
}

RankReport make_report(const TensorParallelConfig& config, const Backend& local,
                       const std::vector<Graph>& shards) {
  RankReport report{config.pool->size(), available_memory() / local_size()};
  for (size_t index = 0; index < shards.size(); ++index) {
    const double unsharded = std::max<int64_t>(1, layer_weight_count(*config.graphs[index]));
    const MemoryProfile profile = local.profile(shards[index], {});
    report.shards.push_back(
        {profile.weight_bytes, layer_weight_count(shards[index]) / unsharded, profile.layout});
  }
  return report;
}

void put_report(const RankReport& report, Message& message) {
  message.put(report.threads);
  message.put(report.available_bytes);
  message.put(report.shards.size());
  for (const RankReport::Shard& shard : report.shards) {
    message.put(shard.weight_bytes);
    message.put(shard.layer_fraction);
    message.put(shard.layout.state_bytes);
    message.put_list(shard.layout.groups);
  }
}

RankReport take_report(Message& message) {
  RankReport report{message.take<int>(), message.take<size_t>()};
  report.shards.resize(message.take<size_t>());
  for (RankReport::Shard& shard : report.shards) {
    shard = {message.take<size_t>(), message.take<double>(), {.state_bytes = message.take<size_t>()}};
    message.take_list(shard.layout.groups);
  }
  return report;
}

size_t block_bytes(const CacheLayout& layout, int pool) {
  return pool == kStatePool ? layout.state_bytes : layout.groups.at(pool).block_bytes;
}

void read_block(const ModelRunner& runner, int pool, int block, std::span<std::byte> out) {
  pool == kStatePool ? runner.read_state(block, out) : runner.read_block(pool, block, out);
}

void write_block(ModelRunner& runner, int pool, int block, std::span<const std::byte> in) {
  pool == kStatePool ? runner.write_state(block, in) : runner.write_block(pool, block, in);
}

void copy_block(ModelRunner& runner, int pool, int from, int to) {
  pool == kStatePool ? runner.copy_state(from, to) : runner.copy_block(pool, from, to);
}

}  // namespace sluice::mpi
