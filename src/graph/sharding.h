// Megatron-style tensor parallelism, as a pass over the graph: o_proj and down_proj are row-parallel, and
// each is followed by an all-reduce. The projections that feed them, and the lm_head, are column-parallel.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "graph/graph.h"
#include "graph/split_points.h"

namespace sluice {

// The message names the op, or says what else is in the way.
class CannotShard : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Shard {
  Graph graph;
  std::vector<int> origins;  // for each node, the one of the whole graph that it serves
};

// One rank's shard, as a graph of its own. Every rank must run every batch, because of the all-reduces. Its
// last node gives the rank's `output_shard`, and named outputs are replicated. Reads no weight. Throws
// CannotShard.
Shard shard_graph(const Graph& graph, int rank, int ranks, const op::AllReduce& all_reduce,
                  const ShardOptions& options = {});

// How many weights each node's projections and experts have. The lm_head's do not count.
std::vector<int64_t> layer_weight_counts(const Graph& graph);
int64_t layer_weight_count(const Graph& graph);

}  // namespace sluice
