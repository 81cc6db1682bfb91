#include "llm/pooling/reduction.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::llm {
namespace {

using models::Reduction;
using Finish = models::PoolingRules::Finish;

double dot(std::span<const float> a, std::span<const float> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double length(std::span<const float> values) { return std::max(std::sqrt(dot(values, values)), 1e-12); }

void divide(std::span<float> values, double divisor) {
  for (float& value : values) value = static_cast<float>(value / divisor);
}

}  // namespace

void Reducer::add(std::span<const float> row) {
  totals_.resize(row.size() * reductions_.size());
  ++rows_;
  float* total = totals_.data();
  for (const Reduction reduction : reductions_) {
    if (rows_ == 1 || reduction == Reduction::kLast) {
      std::ranges::copy(row, total);
    } else if (reduction == Reduction::kMax) {
      for (size_t i = 0; i < row.size(); ++i) total[i] = std::max(total[i], row[i]);
    } else if (reduction != Reduction::kFirst) {
      const float weight = reduction == Reduction::kWeightedMean ? static_cast<float>(rows_) : 1;
      for (size_t i = 0; i < row.size(); ++i) total[i] += weight * row[i];
    }
    total += row.size();
  }
}

std::vector<float> Reducer::result() const {
  std::vector<float> result = totals_;
  const size_t width = result.size() / reductions_.size();
  for (size_t part = 0; part < reductions_.size(); ++part) {
    const std::span<float> values = std::span(result).subspan(part * width, width);
    if (reductions_[part] == Reduction::kMean) divide(values, rows_);
    if (reductions_[part] == Reduction::kRootMean) divide(values, std::sqrt(rows_));
    if (reductions_[part] == Reduction::kWeightedMean) divide(values, rows_ * (rows_ + 1.0) / 2);
  }
  return result;
}

void apply_finish(Finish finish, std::span<float> values) {
  if (finish == Finish::kUnitLength) {
    divide(values, length(values));
  } else if (finish == Finish::kSigmoid) {
    for (float& value : values) value = 1 / (1 + std::exp(-value));
  } else if (finish == Finish::kSoftmax) {
    const float highest = std::ranges::max(values);
    for (float& value : values) value = std::exp(value - highest);
    divide(values, std::accumulate(values.begin(), values.end(), 0.0));
  }
}

float cosine(std::span<const float> a, std::span<const float> b) {
  return static_cast<float>(dot(a, b) / (length(a) * length(b)));
}

}  // namespace sluice::llm
