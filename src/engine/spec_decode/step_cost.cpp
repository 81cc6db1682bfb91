#include "engine/spec_decode/step_cost.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

namespace sluice::engine {
namespace {

// Standard deviations: of a row's cost at first, of the part of that which all bands share, of its change
// between two measurements, and of the logarithm of a measured ratio.
constexpr double kInitialError = 0.06;
constexpr double kSharedError = 0.06;
constexpr double kDrift = 0.003;
constexpr double kNoise = 0.12;
// A step that another process held up must not count for much.
constexpr double kMaxSurprise = 0.4;
constexpr double kMinRowCost = 0.001;
constexpr double kMaxRowCost = 1;
// Rows that seem too dear are never drafted, and so never measured. Each step moves the costs back to the
// prior by this fraction.
constexpr double kForgetting = 2e-4;

}  // namespace

StepCost::StepCost(int memory_bound_rows) : prior_(1.0 / std::max(1, memory_bound_rows)) {
  row_costs_.fill(prior_);
  for (int band = 0; band < kBands; ++band) {
    covariance_[band].fill(kSharedError * kSharedError);
    covariance_[band][band] += kInitialError * kInitialError;
  }
}

int StepCost::rows_in_band(int rows, int band) {
  const int end = band + 1 < kBands ? kBandStarts[band + 1] : INT_MAX;
  return std::max(0, std::min(rows, end) - kBandStarts[band]);
}

double StepCost::of(int rows) const {
  double cost = 1;
  for (int band = 0; band < kBands; ++band) cost += row_costs_[band] * rows_in_band(rows, band);
  return cost;
}

void StepCost::record(int sequences, int rows, double seconds) {
  for (double& cost : row_costs_) cost += kForgetting * (prior_ - cost);
  const Step before = std::exchange(last_, {sequences, rows, seconds});
  if (before.sequences == sequences && before.rows != rows && before.seconds > 0 && seconds > 0)
    update(before, last_);
}

void StepCost::update(const Step& before, const Step& after) {
  const double cost_before = of(before.rows);
  const double cost_after = of(after.rows);
  const double surprise = std::clamp(std::log(after.seconds / before.seconds * cost_before / cost_after),
                                     -kMaxSurprise, kMaxSurprise);
  Vector gradient{};
  for (int band = 0; band < kBands; ++band) {
    gradient[band] =
        rows_in_band(after.rows, band) / cost_after - rows_in_band(before.rows, band) / cost_before;
    if (covariance_[band][band] < kInitialError * kInitialError) covariance_[band][band] += kDrift * kDrift;
  }
  Vector spread{};
  double variance = kNoise * kNoise;
  for (int i = 0; i < kBands; ++i) {
    for (int j = 0; j < kBands; ++j) spread[i] += covariance_[i][j] * gradient[j];
    variance += gradient[i] * spread[i];
  }
  for (int i = 0; i < kBands; ++i) {
    row_costs_[i] = std::clamp(row_costs_[i] + spread[i] / variance * surprise, kMinRowCost, kMaxRowCost);
    for (int j = 0; j < kBands; ++j) covariance_[i][j] -= spread[i] * spread[j] / variance;
  }
}

}  // namespace sluice::engine
