// Each of sluice's ops, in ggml's. Operands are contiguous, and on the node's device.
#pragma once

#include "backends/ggml/step.h"

namespace sluice::ggml {

// rowwise.cpp
ggml_tensor* embed(StepBuilder& b, const op::Embed& op);
ggml_tensor* linear(StepBuilder& b, const op::Linear& op, ggml_tensor* x);
ggml_tensor* columns(StepBuilder& b, const op::Columns& op, ggml_tensor* x);
ggml_tensor* norm(StepBuilder& b, const op::Norm& op, ggml_tensor* x);
ggml_tensor* rope(StepBuilder& b, const op::Rope& op, const op::RopeCosSin& angles, ggml_tensor* x);
ggml_tensor* activate(StepBuilder& b, Activation activation, ggml_tensor* x);
ggml_tensor* glu(StepBuilder& b, const Gating& gating, ggml_tensor* gate, ggml_tensor* up);
// Within f16's range, and never NaN.
ggml_tensor* finite(StepBuilder& b, ggml_tensor* x);

// attention.cpp
void kv_write(StepBuilder& b, const op::KvWrite& op, ggml_tensor* keys, ggml_tensor* values);
ggml_tensor* paged_attention(StepBuilder& b, const op::Attention& op, ggml_tensor* queries);
// Without it, all of a micro-batch's scores are held at once.
bool has_flash_attention(const Model& model, int node);

// recurrent.cpp
ggml_tensor* causal_conv(StepBuilder& b, const op::CausalConv& op, ggml_tensor* x);
ggml_tensor* gated_delta(StepBuilder& b, const op::GatedDelta& op, ggml_tensor* qkv, ggml_tensor* decay,
                         ggml_tensor* beta);

// experts.cpp
ggml_tensor* fused_moe(StepBuilder& b, const op::Experts& op, const op::TopKRouter& route, ggml_tensor* x,
                       ggml_tensor* logits);

}  // namespace sluice::ggml
