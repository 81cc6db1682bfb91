#include "engine/pacer.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sluice::engine {
namespace {

constexpr int kFirstBandDepth = 512;
constexpr int kRowsBeforeMeasuring = 16;
// A lone step of fewer rows mostly measures the reading of the weights.
constexpr int kTellingRows = 16;
constexpr double kOverrun = 1.4;

int band(int position) { return std::bit_width(static_cast<unsigned>(position / kFirstBandDepth)); }

}  // namespace

double Pacer::allowance() const {
  // Where decoding alone overruns the pause, starving prefill would not save it.
  if (decode_seconds_ > max_pause_) return 2 * decode_seconds_;
  return std::max(max_pause_ - decode_seconds_, decode_seconds_ / 4);
}

// A depth that was never measured gets an upper bound from the nearest that was.
double Pacer::row_seconds(int position) const {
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

void Pacer::record(double seconds, bool has_streams, std::span<const Chunk> prefill) {
  if (prefill.empty()) {
    // One slow step on a busy machine must not pass for a slow model.
    decode_seconds_ = decode_seconds_ == 0 ? seconds : std::min(seconds, 2 * decode_seconds_);
    overruns_ = 0;
    return;
  }
  if (has_streams) decode_seconds_ = std::min(decode_seconds_, seconds);
  if (has_streams && seconds > kOverrun * max_pause_) ++overruns_;
  double expected = 0;
  int rows = 0;
  for (const Chunk& chunk : prefill) {
    expected += chunk.rows * row_seconds(chunk.position + chunk.rows / 2);
    rows += chunk.rows;
  }
  const double spent = has_streams ? std::max(seconds - decode_seconds_, seconds / 5) : seconds;
  // The last few rows of a prompt say little, unless they were all that there was time for.
  const bool filled_the_step = has_streams && std::max(expected, spent) > allowance() / 2;
  if (rows < kTellingRows && !filled_the_step) return;

  std::array<double, kBands> learnt = row_seconds_;
  for (const Chunk& chunk : prefill) {
    const int middle = chunk.position + chunk.rows / 2;
    const double measured = row_seconds(middle) * spent / expected;
    // Bad news counts at once and good news by halves, since only an overrun is felt.
    const double known = has_streams ? row_seconds(middle) : row_seconds_[band(middle)];
    learnt[band(middle)] = std::max(measured, (measured + known) / 2);
  }
  row_seconds_ = learnt;
}

}  // namespace sluice::engine
