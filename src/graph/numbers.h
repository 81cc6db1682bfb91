// Scalar conversions of the narrow float formats.
#pragma once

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

// Rounds to nearest even. Whatever is too large becomes the largest finite value.
inline uint16_t float_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude >= 0x477FE000) return static_cast<uint16_t>(sign | 0x7BFF);
  if (magnitude < 0x38800000) {
    // Adding a half leaves the subnormal, rounded, in the low bits.
    return static_cast<uint16_t>(sign |
                                 (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FF));
  }
  return static_cast<uint16_t>(sign | (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13);
}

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
