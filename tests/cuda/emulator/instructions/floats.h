// The narrow float formats, and the modifiers that float instructions share.
//
// graph/numbers.h is not used: kernels are compared with code that does use it, and a fault there would then
// be on both sides.
#pragma once

#include <cmath>

#include "emulator/instructions/decoder.h"

namespace sluice::emulator {

// Rounds so that a second rounding, to a narrower format, gives what one rounding would have.
inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const uint32_t toward_zero = to_bits(nearest) - (std::abs(double{nearest}) > std::abs(value));
  return from_bits<float>(toward_zero | (nearest != value));
}

inline constexpr uint16_t kNan16 = 0x7FFF;

struct Half {
  static float widen(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
  static uint16_t narrow(float value) {
    return std::isnan(value) ? kNan16 : std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  }
};

struct Bfloat {
  static float widen(uint16_t bits) { return from_bits<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const uint32_t bits = to_bits(value);
    return std::isnan(value) ? kNan16 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

struct E4m3 {
  static constexpr int kMantissaBits = 3, kBias = 7;
  static constexpr float kLargest = 448;
  static float widen(uint8_t bits) {
    return (bits & 0x7F) == 0x7F ? NAN : Half::widen((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
  }
};

struct E5m2 {
  static constexpr int kMantissaBits = 2, kBias = 15;
  static constexpr float kLargest = 57344;
  static float widen(uint8_t bits) { return Half::widen(bits << 8); }
};

inline bool is_16_bit_float(const Type& type) { return type.name.find("f16") != std::string_view::npos; }

// Calls `body` with a Half or a Bfloat, for a type that holds one or two of them.
template <typename Body>
auto with_16_bit_format(const Type& type, const Body& body) {
  return type.name.starts_with("bf16") ? body(Bfloat{}) : body(Half{});
}

// `.ftz`: returns a slot with the value's subnormals replaced by zeros.
Slot flush_subnormals(Decoder& decoder, const Type& type, Slot value, Slot result = kNoSlot);

// `.sat`: clamps an f32 or f64 to [0, 1], with NaN becoming 0.
void saturate(Decoder& decoder, const Type& type, Slot value);

// The ops that follow round this way: rz, rm or rp. For any other, this emits nothing.
void begin_rounding(Decoder& decoder, std::string_view mode);
void end_rounding(Decoder& decoder, std::string_view mode);

}  // namespace sluice::emulator
