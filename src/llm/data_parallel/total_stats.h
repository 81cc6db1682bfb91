// The statistics of several engines, as those of one.
#pragma once

#include "engine/stats.h"

namespace sluice::llm {

// Only those that never fall, and so run on after their engine is gone.
void add_counters(engine::Stats& total, const engine::Stats& one);
// Leaves `paused` and `cache_usage` alone, which are not sums.
void add_stats(engine::Stats& total, const engine::Stats& one);

}  // namespace sluice::llm
