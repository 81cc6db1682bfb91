#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "backends/cpu/stages/moe.h"

namespace sluice::cpu {
namespace {

using Scoring = op::TopKRouter::Scoring;

// Puts the numbers of the `best` highest keys first. A NaN must not break the ordering: the numbers chosen
// here index the weights.
void rank(const float* keys, int count, int best, int* order) {
  const auto key = [&](int index) { return std::isnan(keys[index]) ? -INFINITY : keys[index]; };
  std::iota(order, order + count, 0);
  std::partial_sort(order, order + best, order + count,
                    [&](int a, int b) { return key(a) != key(b) ? key(a) > key(b) : a < b; });
}

class Router {
 public:
  Router(const op::TopKRouter& op, int experts, Operands operands, Workspace& workspace)
      : op_(op), experts_(experts), operands_(std::move(operands)), workspace_(workspace) {
    workspace.need_scratch(4 * sizeof(float) * experts);
  }

  void operator()(int index, const Row&, int worker) const {
    const float* logits = operands_.inputs[0]->floats(index);
    float* out = operands_.output->floats(index);
    float* weights = out + op_.top_k;
    auto* scores = workspace_.scratch<float>(worker);
    auto* order = reinterpret_cast<int*>(scores + 3 * experts_);
    const bool is_given = operands_.inputs.size() > 1;
    float total = 0;
    if (op_.scoring == Scoring::kSoftmax && op_.correction_bias.empty() && op_.top_groups == op_.groups &&
        !is_given) {
      // The logits are in the same order as their softmax, so only some need an exponential.
      rank(logits, experts_, op_.top_k, order);
      const auto weight = [&](int place) { return std::exp(logits[order[place]] - logits[order[0]]); };
      for (int place = 0; place < (op_.renormalize ? op_.top_k : experts_); ++place) total += weight(place);
      for (int place = 0; place < op_.top_k; ++place) weights[place] = weight(place);
    } else {
      score(logits, scores);
      is_given ? take_given(operands_.inputs[1]->floats(index), order) : choose(scores, order);
      for (int place = 0; place < op_.top_k; ++place) total += weights[place] = scores[order[place]];
      total = op_.renormalize ? total + (op_.scoring == Scoring::kSoftmax ? 0 : op_.epsilon) : 1;
    }
    for (int place = 0; place < op_.top_k; ++place) {
      out[place] = static_cast<float>(order[place]);
      weights[place] =
          weights[place] / total * (op_.expert_scales.empty() ? 1 : op_.expert_scales[order[place]]);
    }
  }

 private:
  void score(const float* logits, float* scores) const {
    const Kernels& kernels = workspace_.kernels;
    if (op_.scoring == Scoring::kSigmoid)
      return kernels.activate(Activation::kSigmoid, logits, experts_, scores);
    if (op_.scoring == Scoring::kSqrtSoftplus) {
      kernels.activate(Activation::kSoftplus, logits, experts_, scores);
      std::transform(scores, scores + experts_, scores, [](float x) { return std::sqrt(x); });
      return;
    }
    const float highest = *std::max_element(logits, logits + experts_);
    std::transform(logits, logits + experts_, scores, [&](float x) { return x - highest; });
    kernels.exp(scores, experts_, scores);
    kernels.scale(scores, 1 / kernels.sum(scores, experts_), experts_, scores);
  }

  void take_given(const float* numbers, int* order) const {
    for (int place = 0; place < op_.top_k; ++place) {
      if (!(numbers[place] >= 0 && numbers[place] < static_cast<float>(experts_)))
        throw std::out_of_range("hash routing chose expert " + std::to_string(numbers[place]) + " of " +
                                std::to_string(experts_));
      order[place] = static_cast<int>(numbers[place]);
    }
  }

  // The scores are followed by room for the biased ones, and for the groups'.
  void choose(float* scores, int* order) const {
    float* biased = scores + experts_;
    std::copy_n(scores, experts_, biased);
    if (!op_.correction_bias.empty())
      workspace_.kernels.add(biased, op_.correction_bias.data(), experts_, biased);
    if (op_.top_groups < op_.groups) {
      const int size = experts_ / op_.groups;
      float* group_scores = biased + experts_;
      for (int group = 0; group < op_.groups; ++group) {
        const float* members = biased + group * size;
        rank(members, size, std::min(2, size), order);
        group_scores[group] = members[order[0]] + (size > 1 ? members[order[1]] : 0);
      }
      rank(group_scores, op_.groups, op_.top_groups, order);
      for (int place = op_.top_groups; place < op_.groups; ++place)
        std::fill_n(biased + order[place] * size, size, -INFINITY);
    }
    rank(biased, experts_, op_.top_k, order);
  }

  op::TopKRouter op_;
  int experts_;
  Operands operands_;
  Workspace& workspace_;
};

}  // namespace

RowFunction router_function(const op::TopKRouter& op, int experts, const Operands& operands,
                            Workspace& workspace) {
  return Router(op, experts, operands, workspace);
}

}  // namespace sluice::cpu
