// From sluice's graph to ggml's.
#pragma once

#include "backends/ggml/step.h"

namespace sluice::ggml {

MicroBatchLimits micro_batch_limits(const Model& model);

// More tensors than any step of this graph has.
size_t most_tensors(const Graph& graph);

// The step lives in `context`, which is emptied first and has room for most_tensors. Throws
// Unsupported for an op that has no lowering.
Step lower(Model& model, const Shape& shape, ggml_context* context);

// ggml aborts on an op that a device lacks, so this asks first, and throws Unsupported.
void require_support(const Model& model, const Step& step);

}  // namespace sluice::ggml
