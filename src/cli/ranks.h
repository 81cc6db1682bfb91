// Tensor parallelism over the processes that mpirun starts.
#pragma once

#include "cli/target.h"

namespace sluice::cli {

// Among the processes of one mpirun. Without it, they are 0 and 1.
int own_rank();
int rank_count();

// These throw UsageError if the flags do not suit the ranks.

// For rank 0.
std::unique_ptr<Target> lead_ranks(const Settings& settings, const std::vector<const Graph*>& graphs);
// For every other. Returns when rank 0 stops.
void follow_rank_zero(const Settings& settings, const std::vector<const Graph*>& graphs);

}  // namespace sluice::cli
