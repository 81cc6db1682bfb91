// Scalar conversions of the narrow float formats.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace sluice {

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float f16_to_float(uint16_t bits) {
  const uint32_t shifted = uint32_t{bits & 0x7FFFU} << 13;
  // The product rebiases the exponent, and normalises a subnormal on the way.
  const uint32_t magnitude = shifted >= 0x0F800000
                                 ? shifted | 0x7F800000
                                 : std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  return std::bit_cast<float>(magnitude | uint32_t{bits & 0x8000U} << 16);
}

// Rounds to nearest even, into a format whose exponent has this bias. Whatever is too large, or is NaN,
// becomes `largest`.
template <int kMantissaBits, int kBias, int kSignBit>
uint32_t narrow_float(float value, float largest) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 31 << kSignBit;
  const uint32_t magnitude = std::min(bits & 0x7FFFFFFF, std::bit_cast<uint32_t>(largest));
  if (magnitude < kRebias + (1U << 23)) {
    // Adding this leaves the subnormal, rounded, in the low bits.
    constexpr auto kAligner = std::bit_cast<float>(kRebias + ((kDropped + 1U) << 23));
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kAligner) & 0xFFFF);
  }
  return sign |
         (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1)) >> kDropped;
}

inline uint16_t float_to_f16(float value) {
  return static_cast<uint16_t>(narrow_float<10, 15, 15>(value, 65504));
}

inline uint8_t float_to_e4m3(float value) { return static_cast<uint8_t>(narrow_float<3, 7, 7>(value, 448)); }

// The two NaN codes read as 480 and -480.
inline float e4m3_to_float(uint8_t bits) {
  return f16_to_float(static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7)) * 256;
}

// Code 0 reads as 0 rather than 2^-127.
inline float e8m0_to_float(uint8_t bits) { return std::bit_cast<float>(uint32_t{bits} << 23); }

// Twice the E2M1 values, which makes them integers.
inline constexpr std::array<int8_t, 16> kDoubledFp4 = {0, 1,  2,  3,  4,  6,  8,  12,
                                                       0, -1, -2, -3, -4, -6, -8, -12};

// The values of GGUF's IQ4_NL and IQ4_XS codes.
inline constexpr std::array<int8_t, 16> kIq4 = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};

}  // namespace sluice
