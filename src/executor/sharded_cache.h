// A cache whose blocks and state slots are several ranks' parts, one after another.
#pragma once

#include <span>

#include "executor/model_runner.h"

namespace sluice {

CacheLayout joined_layout(std::span<const CacheLayout> parts);

// The limits of one of that many parts.
Limits part_limits(Limits whole, int parts);

// The most that the part holds of any one pool.
double cache_fraction(const CacheLayout& part, const CacheLayout& whole);

}  // namespace sluice
