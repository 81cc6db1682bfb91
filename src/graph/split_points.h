// Chooses which nodes give partial sums, and each rank's range of them. They are the projections that end an
// attention block or an MLP, MoE layers, and embedding tables. A split Norm is one whose input is gathered.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace sluice {

struct ColumnRange {
  int first = 0;
  int count = 0;
};

struct ShardOptions {
  bool expert_parallel = false;  // a rank has whole experts, and not a slice of each
  bool vocab_parallel = false;   // a rank has some rows of each embedding table

  // Experts that are too narrow to slice are whole in any case.
  bool has_whole_experts(const op::Experts& moe, int ranks) const;
};

// The rank's part of `width` columns, in whole units. If those do not come out even, `turn` decides which
// ranks get one more.
ColumnRange shard_range(int width, int unit, int rank, int ranks, int turn = 0);

// The logits are split at multiples of this, if there are enough, so that vector code can join them.
inline constexpr int kOutputShardUnit = 16;

// The columns of the logits that a rank's graph gives, and its rows of an embedding table.
ColumnRange output_shard(int width, int rank, int ranks);

// For each node, the columns, whole experts or rows of a table that this rank sums over, or nothing if the
// node is not split. All ranks split the same nodes. Any choice here gives right results: a poor one only
// makes ranks repeat each other's work.
std::vector<std::optional<ColumnRange>> choose_split_points(const Graph& graph, int rank, int ranks,
                                                            const ShardOptions& options);

}  // namespace sluice
