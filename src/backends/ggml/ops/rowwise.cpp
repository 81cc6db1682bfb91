// The row-wise ops.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/ggml/ops/ops.h"

namespace sluice::ggml {
namespace {

// ggml's CPU device looks GELU up in a table of f16.
ggml_tensor* exact_gelu_tanh(ggml_context* context, ggml_tensor* x) {
  const float slope = 2 * std::sqrt(2 / std::numbers::pi_v<float>);
  ggml_tensor* factor = ggml_scale_bias(context, ggml_mul(context, x, x), 0.044715F * slope, slope);
  return ggml_mul(context, ggml_sigmoid(context, ggml_mul(context, factor, x)), x);
}

}  // namespace

// The table stays in its file on the host, where it takes none of the device's memory.
ggml_tensor* embed(StepBuilder& b, const op::Embed& op) {
  const size_t width = op.table->columns();
  EncodedRow encoded;
  encoded.resize(op.table->encoding(), op.table->columns());
  return b.input(
      {"embeddings", b.node}, GGML_TYPE_F32, {op.table->columns(), b.shape().rows, 1, 1},
      [&op, width, encoded](const StepInput& batch, const MicroBatch& micro_batch, void* out) mutable {
        auto* row = static_cast<float*>(out);
        for (const Chunk& chunk : micro_batch.chunks) {
          for (int i = 0; i < chunk.rows; ++i, row += width) {
            op.table->read_row(op.by_position ? chunk.position + i : batch.tokens[chunk.batch_row + i],
                               encoded);
            decode_row(op.table->encoding(), encoded, {row, width});
          }
        }
        op.table->check_unchanged();
      });
}

ggml_tensor* linear(StepBuilder& b, const op::Linear& op, ggml_tensor* x) {
  const Stack& stack = b.model.weights.stack({b.node, 0}, [&] { return std::vector{&op.projection}; });
  x = ggml_mul_mat(b.context, stack.matrices, x);
  if (stack.row_scales != nullptr) x = ggml_mul(b.context, x, stack.row_scales);
  return stack.biases != nullptr ? ggml_add(b.context, x, stack.biases) : x;
}

ggml_tensor* columns(StepBuilder& b, const op::Columns& op, ggml_tensor* x) {
  const auto is_jump = [](int before, int after) { return after != before + 1; };
  if (std::ranges::adjacent_find(op.indices, is_jump) == op.indices.end())
    return b.columns_of(x, op.indices.front(), std::ssize(op.indices));
  const auto transposed = [&](ggml_tensor* y) { return ggml_cont(b.context, ggml_transpose(b.context, y)); };
  return transposed(
      ggml_get_rows(b.context, transposed(x), b.model.weights.indices({b.node, 0}, op.indices)));
}

ggml_tensor* norm(StepBuilder& b, const op::Norm& op, ggml_tensor* x) {
  const bool is_whole = op.width == x->ne[0];
  ggml_tensor* y = is_whole ? x : b.reshape(x, op.width, x->ne[0] / op.width, x->ne[1]);
  y = (op.centre ? ggml_norm : ggml_rms_norm)(b.context, y, op.epsilon);
  if (!op.weight.empty()) y = ggml_mul(b.context, y, b.floats(0, op.weight));
  if (!op.bias.empty()) y = ggml_add(b.context, y, b.floats(1, op.bias));
  return b.reshape(y, x->ne[0], x->ne[1]);
}

// With a base of 1, ggml's angle is the position over a divisor, which can then stand for any frequency.
ggml_tensor* rope(StepBuilder& b, const op::Rope& op, const op::RopeCosSin& angles, ggml_tensor* x) {
  constexpr float kNoRotation = 1e30F;
  const auto pairs = std::ssize(angles.frequencies);
  ggml_tensor* divisors = b.model.weights.floats({b.node, 0}, [&] {
    std::vector<float> values(op.pair_distance, kNoRotation);
    std::ranges::transform(angles.frequencies, values.begin(),
                           [](float frequency) { return frequency == 0 ? kNoRotation : 1 / frequency; });
    return values;
  });
  ggml_tensor* positions =
      b.indices({"positions"}, b.shape().rows, [](const MicroBatch& micro_batch, auto& out) {
        for (const Chunk& chunk : micro_batch.chunks) {
          for (int i = 0; i < chunk.rows; ++i) out.push_back(chunk.position + i);
        }
      });
  // ggml would also scale the pairs that are not rotated.
  const bool scales_after = pairs < op.pair_distance && angles.scale != 1;
  ggml_tensor* y =
      ggml_rope_ext(b.context, b.reshape(x, op.head_dim, x->ne[0] / op.head_dim, x->ne[1]), positions,
                    divisors, 2 * op.pair_distance, GGML_ROPE_TYPE_NEOX, /*n_ctx_orig=*/1,
                    /*freq_base=*/1, /*freq_scale=*/1, /*ext_factor=*/0, scales_after ? 1 : angles.scale,
                    /*beta_fast=*/1, /*beta_slow=*/1);
  if (scales_after) {
    std::vector<float> scales(op.head_dim, 1);
    for (const int first : {0, op.pair_distance}) std::fill_n(scales.begin() + first, pairs, angles.scale);
    y = ggml_mul(b.context, y, b.floats(1, scales));
  }
  return b.reshape(y, x->ne[0], x->ne[1]);
}

ggml_tensor* activate(StepBuilder& b, Activation activation, ggml_tensor* x) {
  switch (activation) {
    case Activation::kSilu:
      return ggml_silu(b.context, x);
    case Activation::kGeluTanh:
      return b.model.options.precision.float32 ? exact_gelu_tanh(b.context, x) : ggml_gelu(b.context, x);
    case Activation::kGeluErf:
      return ggml_gelu_erf(b.context, x);
    case Activation::kRelu:
      return ggml_relu(b.context, x);
    case Activation::kSigmoid:
      return ggml_sigmoid(b.context, x);
    case Activation::kTanh:
      return ggml_tanh(b.context, x);
    default:
      throw Unsupported("the ggml backend lacks one of this model's activations");
  }
}

ggml_tensor* glu(StepBuilder& b, const Gating& gating, ggml_tensor* gate, ggml_tensor* up) {
  const bool is_one_gate = gate->ne[0] != up->ne[0];
  if (gating.limit != 0) {
    if (is_one_gate) gate = ggml_repeat_4d(b.context, gate, up->ne[0], up->ne[1], 1, 1);
    return ggml_swiglu_oai(b.context, gate, up, 1.702F, gating.limit);
  }
  if (!is_one_gate && gating.activation == Activation::kSilu) return ggml_swiglu_split(b.context, gate, up);
  if (!is_one_gate && gating.activation == Activation::kGeluTanh && !b.model.options.precision.float32)
    return ggml_geglu_split(b.context, gate, up);
  return ggml_mul(b.context, up, activate(b, gating.activation, gate));
}

ggml_tensor* finite(StepBuilder& b, ggml_tensor* x) {
  constexpr float kLargestHalf = 65504;
  // Vulkan's clamp lets a NaN through, but not its maximum. Either way x is copied, since older ggmls clamp
  // in place.
  const std::string& driver = b.device().info.driver;
  x = driver == "CPU" || driver == "CUDA" || driver == "ROCm"
          ? ggml_cont(b.context, x)
          : ggml_sub(b.context, ggml_relu(b.context, x), ggml_relu(b.context, ggml_scale(b.context, x, -1)));
  return ggml_clamp(b.context, x, -kLargestHalf, kLargestHalf);
}

}  // namespace sluice::ggml
