// The statistics of several engines, as those of one.
#pragma once

#include "engine/stats.h"

namespace sluice::llm {

// Leaves `paused` and `cache_usage` alone, which are not sums.
void add_stats(engine::Stats& total, const engine::Stats& one);

}  // namespace sluice::llm
