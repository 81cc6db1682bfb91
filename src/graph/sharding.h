// Megatron-style tensor parallelism, as a pass over the graph: o_proj and down_proj are row-parallel, and
// each is followed by an all-reduce. The projections that feed them, and the lm_head, are column-parallel.
#pragma once

#include <cstdint>

#include "graph/graph.h"
#include "graph/split_points.h"

namespace sluice {

// The columns of the logits that a rank's graph gives.
inline ColumnRange output_shard(int width, int rank, int ranks) { return shard_range(width, 1, rank, ranks); }

// One rank's shard, as a graph of its own. Every rank must run every batch, because of the all-reduces. Named
// outputs are replicated. Reads no weight. Throws std::runtime_error, naming the op, for one that it cannot
// divide.
Graph shard_graph(const Graph& graph, int rank, int ranks, const op::AllReduce& all_reduce);

// How many weights its projections and experts have, without the lm_head.
int64_t layer_weight_count(const Graph& graph);

}  // namespace sluice
