// The primitives of isa_portable.h, for AVX-512 with VNNI; and the dot products of int16 and, where it has
// one, of bf16.
#pragma once

#include <immintrin.h>

#define SLUICE_VECTOR_BYTES 64
#include "backends/cpu/kernels/vector_types.h"

namespace sluice::cpu::SLUICE_ISA {

// Two vectors leave registers for an integer tile's float totals, which makes it a sixth faster than four.
inline constexpr int kPanelVectors = 2;
inline constexpr int kFloatRows = 8;
inline constexpr int kIntRows = 6;
inline constexpr int kQueryRows = 6;
inline constexpr int kQueryVectors = 4;
inline constexpr bool kShortSums = false;
inline constexpr bool kSignedWeights = false;

SLUICE_INLINE void pin(Words& sums) { asm volatile("" : "+v"(sums)); }

SLUICE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

SLUICE_INLINE bool any(Ints mask) { return _mm512_movepi32_mask(as<__m512i>(mask)) != 0; }

SLUICE_INLINE Floats widen(Halves halves) { return _mm512_cvtph_ps(as<__m256i>(halves)); }

SLUICE_INLINE Halves narrow(Floats values) {
  return as<Halves>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

SLUICE_INLINE Words look_up(const uint8_t* table, Words nibbles) {
  return as<Words>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), as<__m512i>(nibbles)));
}

SLUICE_INLINE Words dot_step(Words sums, Words weights, Words inputs) {
  return as<Words>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(weights), as<__m512i>(inputs)));
}

SLUICE_INLINE Ints dot_total(Words sums) { return as<Ints>(sums); }

#define SLUICE_INT16_DOT

// Adds to each lane the products of its two signed 16-bit weights and two inputs.
SLUICE_INLINE Words int16_dot(Words sums, Words weights, Words inputs) {
  // The compiler would turn the intrinsic into a multiplication and an addition.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
}

#ifdef __AVX512BF16__
#define SLUICE_BF16_DOT

// Adds to each lane the products of its two bf16 weights and two bf16 inputs.
SLUICE_INLINE Floats bf16_dot(Floats sums, Words weights, Words inputs) {
  return _mm512_dpbf16_ps(sums, as<__m512bh>(weights), as<__m512bh>(inputs));
}
#endif

}  // namespace sluice::cpu::SLUICE_ISA
