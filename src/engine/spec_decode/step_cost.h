// Measures how a decode step's time grows with its rows.
#pragma once

#include <array>

namespace sluice::engine {

// Seconds change with the context's length and the machine's load, so it only learns from the ratio of two
// successive steps. Each band of rows has a cost for one row, and a Kalman filter estimates them together.
class StepCost {
 public:
  // Until it is measured, a step of `memory_bound_rows` is taken to cost about twice a step of one.
  explicit StepCost(int memory_bound_rows);

  // In steps of one row.
  double of(int rows) const;
  // For a step in which all `sequences` were decoding.
  void record(int sequences, int rows, double seconds);
  // The next step cannot be compared with the last.
  void interrupt() { last_ = {}; }

 private:
  static constexpr std::array kBandStarts = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256};
  static constexpr int kBands = kBandStarts.size();
  using Vector = std::array<double, kBands>;
  struct Step {
    int sequences = 0;
    int rows = 0;
    double seconds = 0;
  };

  static int rows_in_band(int rows, int band);
  void update(const Step& before, const Step& after);

  double prior_;
  Vector row_costs_{};
  std::array<Vector, kBands> covariance_{};
  Step last_;
};

}  // namespace sluice::engine
