// MoE: top-k routing and the experts.
#include "backends/ggml/ops/ops.h"

namespace sluice::ggml {
namespace {

using Expert = op::Experts::Expert;

// From a table of [width, experts] to [width, top_k, rows].
ggml_tensor* rows_for(StepBuilder& b, ggml_tensor* table, ggml_tensor* chosen) {
  ggml_tensor* flat = b.reshape(ggml_cont(b.context, chosen), ggml_nelements(chosen), 1);
  return b.reshape(ggml_get_rows(b.context, table, flat), table->ne[0], chosen->ne[0], chosen->ne[1]);
}

// [1, top_k, rows]
ggml_tensor* route_weights(StepBuilder& b, const op::TopKRouter& route, ggml_tensor* logits,
                           ggml_tensor* chosen) {
  const int64_t count = logits->ne[0];
  const int64_t rows = logits->ne[1];
  ggml_tensor* all = route.renormalize ? logits : ggml_soft_max(b.context, logits);
  ggml_tensor* weights = ggml_get_rows(b.context, b.reshape(all, 1, count, rows), chosen);
  if (route.renormalize)
    weights =
        b.reshape(ggml_soft_max(b.context, b.reshape(weights, route.top_k, rows)), 1, route.top_k, rows);
  if (route.expert_scales.empty()) return weights;
  return ggml_mul(b.context, weights,
                  rows_for(b, b.reshape(b.floats(0, route.expert_scales), 1, count), chosen));
}

}  // namespace

ggml_tensor* fused_moe(StepBuilder& b, const op::Experts& op, const op::TopKRouter& route, ggml_tensor* x,
                       ggml_tensor* logits) {
  // A sort of NaNs can name an expert that does not exist.
  logits = finite(b, logits);
  ggml_tensor* chosen = ggml_argsort_top_k(b.context, logits, route.top_k);
  ggml_tensor* weights = route_weights(b, route, logits, chosen);
  b.add(weights);

  const auto project = [&](int slot, Projection Expert::* part, ggml_tensor* input) {
    const Stack& stack = b.model.weights.stack({b.node, slot}, [&] {
      std::vector<const Projection*> parts;
      parts.reserve(op.experts.size());
      for (const Expert& expert : op.experts) parts.push_back(&(expert.*part));
      return parts;
    });
    ggml_tensor* y = ggml_mul_mat_id(b.context, stack.matrices, input, chosen);
    if (stack.row_scales != nullptr) y = ggml_mul(b.context, y, rows_for(b, stack.row_scales, chosen));
    return stack.biases != nullptr ? ggml_add_id(b.context, y, stack.biases, chosen) : y;
  };
  x = b.reshape(x, x->ne[0], 1, x->ne[1]);
  ggml_tensor* gate = project(0, &Expert::gate, x);
  ggml_tensor* up = project(1, &Expert::up, x);
  return b.sum_slices(ggml_mul(b.context, project(2, &Expert::down, glu(b, op.gating, gate, up)), weights));
}

}  // namespace sluice::ggml
