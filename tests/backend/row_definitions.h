// The interpreter's arithmetic, and its definitions of the longer ops that need nothing but one row.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "backend/interpreter.h"

namespace sluice::test::definitions {

using Vector = std::vector<double>;

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kRelu2:
      return x > 0 ? x * x : 0;
    case Activation::kSoftplus:
      return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
    case Activation::kIdentity:
      return x;
    case Activation::kSignedSqrt:
      return x == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(x), 1e-6)), x);
    default:
      return std::tanh(x);
  }
}

inline double gated(const Gating& gating, double gate, double up) {
  if (gating.limit == 0) return activate(gating.activation, gate) * up;
  const double limit = gating.limit;
  up = std::clamp(up, -limit, limit);
  if (gating.form == Gating::Form::kClampAfter)
    return std::min(activate(gating.activation, gate), limit) * up;
  gate = std::min(gate, limit);
  if (gating.form == Gating::Form::kClampBefore) return activate(gating.activation, gate) * up;
  return gate * sigmoid(1.702 * gate) * (up + 1);
}

inline double dot(const double* a, const double* b, int count) {
  return std::inner_product(a, a + count, b, 0.0);
}

template <typename Function>
Vector generate(int count, Function function) {
  Vector out(count);
  for (int i = 0; i < count; ++i) out[i] = function(i);
  return out;
}

inline Vector norm(const op::Norm& op, const Vector& row) {
  Vector out;
  for (auto run = row.begin(); run != row.end(); run += op.width) {
    const double mean = op.centre ? std::accumulate(run, run + op.width, 0.0) / op.width : 0;
    const Vector x = generate(op.width, [&](int i) { return run[i] - mean; });
    const double deviation = std::sqrt(dot(x.data(), x.data(), op.width) / op.width + op.epsilon);
    for (int i = 0; i < op.width; ++i) {
      out.push_back(x[i] / deviation * (op.weight.empty() ? 1 : op.weight[i]) +
                    (op.bias.empty() ? 0 : op.bias[i]));
    }
  }
  return out;
}

inline Vector softmax(Vector x) {
  const double highest = std::ranges::max(x);
  double total = 0;
  for (double& value : x) total += value = std::exp(value - highest);
  for (double& value : x) value /= total;
  return x;
}

// The numbers of the `count` highest scores, best first. Ties go to the lower number.
inline std::vector<int> best_of(const Vector& scores, int count) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  count = std::min(count, static_cast<int>(order.size()));
  std::ranges::partial_sort(order, order.begin() + count, {},
                            [&](int i) { return std::pair(-scores[i], i); });
  order.resize(count);
  return order;
}

// `given` is null unless the experts are.
inline Vector route(const op::TopKRouter& op, const Vector& logits, const Vector* given) {
  using enum op::TopKRouter::Scoring;
  const int experts = static_cast<int>(logits.size());
  const Vector scores = op.scoring == kSoftmax ? softmax(logits) : generate(experts, [&](int i) {
    return op.scoring == kSigmoid ? sigmoid(logits[i])
                                  : std::sqrt(activate(Activation::kSoftplus, logits[i]));
  });
  const Vector biased = generate(
      experts, [&](int i) { return scores[i] + (op.correction_bias.empty() ? 0 : op.correction_bias[i]); });
  const int size = experts / op.groups;
  const Vector group_scores = generate(op.groups, [&](int group) {
    double total = 0;
    for (const int i : best_of({&biased[group * size], &biased[group * size] + size}, 2))
      total += biased[group * size + i];
    return total;
  });
  Vector eligible(experts, -INFINITY);
  for (const int group : best_of(group_scores, op.top_groups))
    std::copy_n(&biased[group * size], size, &eligible[group * size]);
  const std::vector<int> chosen =
      given != nullptr ? std::vector<int>(given->begin(), given->end()) : best_of(eligible, op.top_k);
  double total = op.scoring == kSoftmax ? 0 : op.epsilon;
  for (const int expert : chosen) total += scores[expert];
  return generate(2 * op.top_k, [&](int i) -> double {
    const int expert = chosen[i % op.top_k];
    if (i < op.top_k) return expert;
    return scores[expert] / (op.renormalize ? total : 1) *
           (op.expert_scales.empty() ? 1 : op.expert_scales[expert]);
  });
}

inline Vector sinkhorn(const op::Sinkhorn& op, const Vector& logits) {
  const int size = op.size;
  Vector matrix;
  for (auto row = logits.begin(); row != logits.end(); row += size) {
    for (const double value : softmax({row, row + size})) matrix.push_back(value + op.epsilon);
  }
  for (int turn = 1; turn < 2 * op.iterations; ++turn) {
    matrix = generate(size * size, [&](int i) {
      double total = op.epsilon;
      for (int j = 0; j < size; ++j)
        total += turn % 2 == 1 ? matrix[j * size + i % size] : matrix[i / size * size + j];
      return matrix[i] / total;
    });
  }
  return matrix;
}

}  // namespace sluice::test::definitions
