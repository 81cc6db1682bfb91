#include "distributed/mpi/share.h"

#include <algorithm>

#include "distributed/mpi/sharding.h"

namespace sluice::mpi {

std::vector<Graph> shard_all(const Setup& setup, const Communicator& link, Reduction& reduction) {
  const op::AllReduce all_reduce{[&reduction](std::span<float> values) { reduction.sum(values); }};
  std::vector<Graph> shards;
  shards.reserve(setup.graphs.size());
  for (const Graph* graph : setup.graphs)
    shards.push_back(shard(*graph, link.rank(), link.ranks(), all_reduce));
  return shards;
}

// Each rank routes to experts by its own arithmetic, and they must all choose alike.
std::string identity(const Setup& setup) {
  const cpu::Backend backend(setup.options);
  std::string text = "sluice " + setup.version + " with " + backend.options().instruction_set + " kernels";
  if (setup.options.float32) text += " in float32";
  if (setup.options.fp8_cache) text += ", an fp8 cache";
  for (const Graph* graph : setup.graphs) {
    text += ", a model of " + std::to_string(graph->nodes().size()) + " ops and " +
            std::to_string(backend.weight_bytes(*graph)) + " bytes";
  }
  return text;
}

RankReport make_report(const Setup& setup, const std::vector<Graph>& shards) {
  const cpu::Backend backend(setup.options);
  RankReport report{backend.options().threads, setup.available_bytes};
  for (size_t index = 0; index < shards.size(); ++index) {
    const double whole = std::max<int64_t>(1, layer_weight_count(*setup.graphs[index]));
    report.shares.push_back({backend.weight_bytes(shards[index]), layer_weight_count(shards[index]) / whole,
                             backend.cache_layout(shards[index])});
  }
  return report;
}

void put_report(const RankReport& report, Message& message) {
  message.put(report.threads);
  message.put(report.available_bytes);
  message.put(report.shares.size());
  for (const RankReport::Share& share : report.shares) {
    message.put(share.weight_bytes);
    message.put(share.layer_fraction);
    message.put(share.layout.state_bytes);
    message.put_list(share.layout.groups);
  }
}

RankReport take_report(Message& message) {
  RankReport report{message.take<int>(), message.take<size_t>()};
  report.shares.resize(message.take<size_t>());
  for (RankReport::Share& share : report.shares) {
    share = {message.take<size_t>(), message.take<double>(), {.state_bytes = message.take<size_t>()}};
    message.take_list(share.layout.groups);
  }
  return report;
}

size_t block_bytes(const CacheLayout& layout, int pool) {
  return pool == kStatePool ? layout.state_bytes : layout.groups.at(pool).block_bytes;
}

void read_block(const ModelRunner& program, int pool, int block, std::span<std::byte> out) {
  pool == kStatePool ? program.read_state(block, out) : program.read_block(pool, block, out);
}

void write_block(ModelRunner& program, int pool, int block, std::span<const std::byte> in) {
  pool == kStatePool ? program.write_state(block, in) : program.write_block(pool, block, in);
}

void copy_block(ModelRunner& program, int pool, int from, int to) {
  pool == kStatePool ? program.copy_state(from, to) : program.copy_block(pool, from, to);
}

}  // namespace sluice::mpi
