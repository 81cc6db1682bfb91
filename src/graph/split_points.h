// Chooses which nodes are row-parallel, and each rank's range of their inputs. They are the projections that
// end an attention block or an MLP, and the down projections of MoE layers.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace sluice {

struct ColumnRange {
  int first = 0;
  int count = 0;
};

// The rank's part of `width` columns, in whole units. If those do not come out even, `turn` decides which
// ranks get one more.
ColumnRange shard_range(int width, int unit, int rank, int ranks, int turn = 0);

// For each node, the columns that this rank sums over, or nothing if the node is not split. All ranks split
// the same nodes. Any choice here gives right results: a poor one only makes ranks repeat each other's work.
std::vector<std::optional<ColumnRange>> choose_split_points(const Graph& graph, int rank, int ranks);

}  // namespace sluice
