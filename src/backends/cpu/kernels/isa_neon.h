// The primitives of isa_portable.h, for NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

#define SLUICE_VECTOR_BYTES 16
#include "backends/cpu/kernels/vector_types.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kPanelVectors = 4;
inline constexpr int kFloatRows = 6;
inline constexpr int kIntRows = 4;
inline constexpr int kQueryRows = 6;
inline constexpr int kQueryVectors = 4;
inline constexpr bool kShortSums = false;
inline constexpr bool kSignedWeights = true;

SLUICE_INLINE void pin(Words& sums) { asm volatile("" : "+w"(sums)); }

SLUICE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return as<Floats>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}

SLUICE_INLINE bool any(Ints mask) { return vmaxvq_u32(as<uint32x4_t>(mask)) != 0; }

SLUICE_INLINE Floats widen(Halves halves) { return as<Floats>(vcvt_f32_f16(as<float16x4_t>(halves))); }

SLUICE_INLINE Halves narrow(Floats values) { return as<Halves>(vcvt_f16_f32(as<float32x4_t>(values))); }

SLUICE_INLINE Words look_up(const uint8_t* table, Words nibbles) {
  return as<Words>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(nibbles)));
}

SLUICE_INLINE Words dot_step(Words sums, Words weights, Words inputs) {
  return as<Words>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(weights), as<int8x16_t>(inputs)));
}

SLUICE_INLINE Ints dot_total(Words sums) { return as<Ints>(sums); }

}  // namespace sluice::cpu::SLUICE_ISA
