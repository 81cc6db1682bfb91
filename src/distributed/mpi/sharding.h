// One rank's share of a model, as a graph of its own.
#pragma once

#include <cstdint>

#include "distributed/mpi/cuts.h"
#include "graph/graph.h"

namespace sluice::mpi {

// The columns of the whole graph's result that a rank's graph gives.
inline Range output_share(int width, int rank, int ranks) { return share_of(width, 1, rank, ranks); }

// Every rank's graph must run every batch, since they meet at each `all_reduce`. Reads no weight. Throws
// std::runtime_error, naming the op, for one that it cannot divide.
Graph shard(const Graph& graph, int rank, int ranks, const op::AllReduce& all_reduce);

// How many weights its projections and experts have, without the last projection, which gives the logits.
int64_t layer_weight_count(const Graph& graph);

}  // namespace sluice::mpi
