// Quantizes a token's activations for weights that have one scale for each channel. The token gets one scale
// too, so that a matmul stays in integers for the whole row.
//
// A plain int8 with the scale of the largest input would round most of a real model's inputs to a few levels.
// So each input is an int8 times a whole number, in the way that costs the instruction set least.
#pragma once

#include "backends/cpu/kernels/input_blocks.h"

namespace sluice::cpu::SLUICE_ISA {

// The int8 values follow a TokenHeader, and these follow them. With kShortSums there is a pair of 16-bit
// multipliers for each half block instead.
struct Outlier {
  uint32_t step;
  uint32_t inputs;  // the step's four, of which one is not zero
};

inline constexpr int kOutlierMultiplier = 128;
inline constexpr int kHalfBlock = kQuantBlock / 2;

// Calls body(first_column, inputs) for each run of kRun columns, with zeros up to a whole block.
template <int kRun, typename Body>
SLUICE_INLINE void for_each_run(const float* x, int count, Body body) {
  for (int first = 0; first < tile_count(count, kQuantBlock) * kQuantBlock; first += kRun) {
    float padded[kRun];
    if (first + kRun > count) {
      for (int i = 0; i < kRun; ++i) padded[i] = first + i < count ? x[first + i] : 0;
    }
    body(first, first + kRun > count ? padded : x + first);
  }
}

// For each input of half a block: of the eight that share its 16-bit sum, the total of the positive ones or
// of the negative ones, whichever is larger.
SLUICE_INLINE EightFloats short_sum_bounds(const float* x) {
  const auto first = load<EightFloats>(x);
  const auto second = load<EightFloats>(x + 8);
  return 0.5F * (short_sums(magnitudes(first), magnitudes(second)) + magnitudes(short_sums(first, second)));
}

// The instruction that widens 16-bit sums also multiplies, so each sum's eight inputs get a multiplier for
// free. Their positive values total at most 128, as do their negative ones, so no sum with unsigned weights
// can saturate or wrap. The multipliers total less than 2^15, so the row's sum fits in 32 bits.
inline TokenHeader quantize_with_multipliers(const float* x, int count, int8_t* values,
                                             uint8_t* multipliers) {
  // Rounding adds up to a half to each of eight, which would allow 124. But equal inputs all round the same
  // way, so that their errors add up, and nearly any number of them divides this.
  constexpr float kLargestTotal = 120;
  constexpr int kMultipliersTotal = 32000;
  EightFloats bounds{};
  for_each_run<kHalfBlock>(x, count,
                           [&](int, const float* run) SLUICE_LAMBDA { bounds += short_sum_bounds(run); });
  const int sums = tile_count(count, kQuantBlock) * 4;
  const float scale =
      greater(1e-30F, bounds[0] + bounds[2]) / (kLargestTotal * static_cast<float>(kMultipliersTotal - sums));
  // A little less, so that a float's error does not round a whole number up to the next.
  const float per_bound = 0.99999F / (kLargestTotal * scale);

  EightFloats total{};  // exact, being below 2^24
  for_each_run<kHalfBlock>(x, count, [&](int first, const float* run) SLUICE_LAMBDA {
    const EightFloats rounded_up =
        greater(EightFloats{} + 1, short_sum_bounds(run) * per_bound + 0.5F) + kRounder;
    const auto bits = as<EightInts>(rounded_up);
    write(multipliers + first / 4, static_cast<uint16_t>(bits[0]));
    write(multipliers + first / 4 + 2, static_cast<uint16_t>(bits[2]));
    const EightFloats multiplier = rounded_up - kRounder;
    const EightFloats inverse = 1 / (multiplier * scale);
    SLUICE_UNROLL for (int i = 0; i < kHalfBlock; i += 8) {
      const EightFloats rounded = load<EightFloats>(run + i) * inverse + kRounder;
      write(values + first + i, __builtin_convertvector(as<EightInts>(rounded), EightBytes));
      total += (rounded - kRounder) * multiplier;
    }
  });
  float sum = 0;
  for (int lane = 0; lane < 8; ++lane) sum += total[lane];
  return {.scale = scale, .sum = static_cast<int32_t>(greater(sum, -0x1p24F))};
}

SLUICE_INLINE Floats absolute(Floats x) { return as<Floats>(as<Words>(x) & 0x7FFFFFFF); }

SLUICE_INLINE int lane_total(Ints x) {
  int total = 0;
  SLUICE_UNROLL for (int lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

// The least magnitude that at most `most` inputs exceed, to within a tenth, by bisection of its logarithm.
inline float outlier_threshold(const float* x, int count, float largest, int most) {
  float high = largest;
  float low = largest / (kOutlierMultiplier - 2);
  for (int round = 0; round < 6; ++round) {
    const float middle = low * __builtin_sqrtf(high / low);
    Ints above{};
    for_each_vector(count,
                    [&](int i, int lanes) SLUICE_LAMBDA { above -= absolute(load(x + i, lanes)) > middle; });
    (lane_total(above) <= most ? high : low) = middle;
  }
  return high;
}

// The scale fits all but the largest few inputs, and each of those gets a second byte, much as in LLM.int8().
// A token has no outliers or a fixed number, padded with zeros, so that the loop over them is predicted.
inline TokenHeader quantize_with_outliers(const float* x, int count, int8_t* values, uint8_t* outliers) {
  constexpr int kInputsPerOutlier = 128;
  Floats magnitude{};
  Floats not_finite{};
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    magnitude = greater(magnitude, absolute(load(x + i, lanes)));
    not_finite += load(x + i, lanes) * 0;
  });
  const float largest = greater(1e-30F, lane_max(magnitude));
  const int most = tile_count(count, kInputsPerOutlier);
  const float threshold = outlier_threshold(x, count, largest, most);
  const bool has_outliers = 1.5F * threshold < largest;
  const float bound = has_outliers ? threshold : largest;
  const float levels = __builtin_floorf(largest / bound * 127);  // the largest input is then exact
  const float inverse = levels / largest;

  TokenHeader header{.scale = largest / levels + lane_sum(not_finite), .outliers = has_outliers ? most : 0};
  __builtin_memset(outliers, 0, header.outliers * sizeof(Outlier));
  Ints total{};
  for_each_run<kLanes>(x, count, [&](int first, const float* run) SLUICE_LAMBDA {
    const Ints rounded = as<Ints>(as<Words>(load(run) * inverse + kRounder) << 16) >> 16;
    total += rounded;
    write(values + first, __builtin_convertvector(rounded, SignedBytes));
    if (!any(absolute(load(run)) > bound) || !has_outliers) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(__builtin_fabsf(run[lane]) > bound)) continue;
      const int high = rounded[lane] / kOutlierMultiplier;
      values[first + lane] = static_cast<int8_t>(rounded[lane] % kOutlierMultiplier);
      header.outliers_sum += high;
      write(outliers, Outlier{static_cast<uint32_t>(first + lane) / 4, static_cast<uint32_t>(high & 0xFF)
                                                                           << (lane % 4 * 8)});
      outliers += sizeof(Outlier);
    }
  });
  header.sum = lane_total(total) - kOutlierMultiplier * header.outliers_sum;
  return header;
}

inline void quantize_token(const float* x, int count, uint8_t* out) {
  auto* values = reinterpret_cast<int8_t*>(out + sizeof(TokenHeader));
  uint8_t* rest = out + sizeof(TokenHeader) + tile_count(count, kQuantBlock) * kQuantBlock;
  write(out, kShortSums ? quantize_with_multipliers(x, count, values, rest)
                        : quantize_with_outliers(x, count, values, rest));
}

}  // namespace sluice::cpu::SLUICE_ISA
