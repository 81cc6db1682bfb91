// Where a graph is divided among ranks: at the projections that end an attention block or an MLP, by their
// inputs, and at mixtures of experts, by the experts' inner columns.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace sluice::mpi {

struct Range {
  int first = 0;
  int count = 0;
};

// The rank's part of `width` columns, in whole units. If those do not come out even, `turn` decides which
// ranks get one more.
Range share_of(int width, int unit, int rank, int ranks, int turn = 0);

// For each node, the columns that this rank sums over, or nothing if the node is not cut. All ranks cut the
// same nodes. Any choice here gives right results: a poor one only makes ranks repeat each other's work.
std::vector<std::optional<Range>> choose_cuts(const Graph& graph, int rank, int ranks);

}  // namespace sluice::mpi
