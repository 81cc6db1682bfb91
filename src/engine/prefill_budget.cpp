#include "engine/prefill_budget.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sluice::engine {
namespace {

constexpr int kFirstBandDepth = 512;
constexpr int kRowsBeforeMeasuring = 16;
// A step of fewer rows is memory bound, and says little about the cost of a row.
constexpr int kMinMeasuredRows = 16;
constexpr double kOverrun = 1.4;

int band(int position) { return std::bit_width(static_cast<unsigned>(position / kFirstBandDepth)); }

}  // namespace

double PrefillBudget::allowance() const {
  // If decoding alone misses the latency target, starving prefill would not meet it either.
  if (decode_seconds_ > max_pause_) return 2 * decode_seconds_;
  return std::max(max_pause_ - decode_seconds_, decode_seconds_ / 4);
}

// A band that was never measured gets an upper bound from the nearest that was.
double PrefillBudget::row_seconds(int position) const {
  const int wanted = band(position);
  for (int distance = 0; distance < kBands; ++distance) {
    if (wanted + distance < kBands && row_seconds_[wanted + distance] > 0)
      return row_seconds_[wanted + distance];
    if (wanted >= distance && row_seconds_[wanted - distance] > 0) {
      return std::ldexp(row_seconds_[wanted - distance], distance);
    }
  }
  return std::ldexp(std::min(allowance(), 1.0) / kRowsBeforeMeasuring, wanted);
}

void PrefillBudget::record(double seconds, bool has_decodes, std::span<const Chunk> prefill) {
  if (prefill.empty()) {
    // The estimate at most doubles, so that one slow step on a busy machine does not distort it.
    decode_seconds_ = decode_seconds_ == 0 ? seconds : std::min(seconds, 2 * decode_seconds_);
    overruns_ = 0;
    return;
  }
  if (has_decodes) decode_seconds_ = std::min(decode_seconds_, seconds);
  if (has_decodes && seconds > kOverrun * max_pause_) ++overruns_;
  double expected = 0;
  int rows = 0;
  for (const Chunk& chunk : prefill) {
    expected += chunk.rows * row_seconds(chunk.position + chunk.rows / 2);
    rows += chunk.rows;
  }
  const double spent = has_decodes ? std::max(seconds - decode_seconds_, seconds / 5) : seconds;
  // A small chunk is a poor measurement, unless the budget allowed no more.
  const bool filled_the_step = has_decodes && std::max(expected, spent) > allowance() / 2;
  if (rows < kMinMeasuredRows && !filled_the_step) return;

  std::array<double, kBands> estimates = row_seconds_;
  for (const Chunk& chunk : prefill) {
    const int middle = chunk.position + chunk.rows / 2;
    const double measured = row_seconds(middle) * spent / expected;
    // Raise the estimate at once, but lower it by a moving average: users only notice an overrun.
    const double known = has_decodes ? row_seconds(middle) : row_seconds_[band(middle)];
    estimates[band(middle)] = std::max(measured, (measured + known) / 2);
  }
  row_seconds_ = estimates;
}

}  // namespace sluice::engine
