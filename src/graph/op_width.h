// Checks an op against its inputs.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace sluice {

// The width of the op's result. Throws std::invalid_argument naming the op, what it needed and what it got.
int op_width(const Op& op, const std::vector<Value>& inputs, const std::vector<KvCache>& caches);

}  // namespace sluice
