// The primitives of isa_portable.h, for AVX2 with FMA and F16C, with or without AVX-VNNI; and the dot product
// of int16.
#pragma once

#include <immintrin.h>

#define SLUICE_VECTOR_BYTES 32
#include "backends/cpu/kernels/vector_types.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kPanelVectors = 2;
inline constexpr int kFloatRows = 6;
inline constexpr int kQueryRows = 6;
inline constexpr int kQueryVectors = 2;
inline constexpr bool kSignedWeights = false;

SLUICE_INLINE void pin(Words& sums) { asm volatile("" : "+x"(sums)); }

SLUICE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

SLUICE_INLINE bool any(Ints mask) { return _mm256_movemask_ps(as<__m256>(mask)) != 0; }

SLUICE_INLINE Floats widen(Halves halves) { return _mm256_cvtph_ps(as<__m128i>(halves)); }

SLUICE_INLINE Halves narrow(Floats values) {
  return as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

SLUICE_INLINE Words look_up(const uint8_t* table, Words nibbles) {
  return as<Words>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), as<__m256i>(nibbles)));
}

#define SLUICE_INT16_DOT

#ifdef __AVXVNNI__
// Intel's cores start two dot products a cycle, which take five, so a tile needs ten sums or more.
inline constexpr int kIntRows = 6;
inline constexpr bool kShortSums = false;

SLUICE_INLINE Words dot_step(Words sums, Words weights, Words inputs) {
  return as<Words>(_mm256_dpbusd_avx_epi32(as<__m256i>(sums), as<__m256i>(weights), as<__m256i>(inputs)));
}

SLUICE_INLINE Ints dot_total(Words sums) { return as<Ints>(sums); }

SLUICE_INLINE Words int16_dot(Words sums, Words weights, Words inputs) {
  // The compiler would turn the intrinsic into a multiplication and an addition. Without the prefix, this
  // would be AVX-512's instruction.
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
  return sums;
}
#else
inline constexpr int kIntRows = 4;
inline constexpr bool kShortSums = true;

SLUICE_INLINE Words dot_step(Words sums, Words weights, Words inputs) {
  return as<Words>(as<Shorts>(sums) +
                   as<Shorts>(_mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(inputs))));
}

SLUICE_INLINE Ints dot_total(Words sums) {
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1)));
}

SLUICE_INLINE Words int16_dot(Words sums, Words weights, Words inputs) {
  return sums + as<Words>(_mm256_madd_epi16(as<__m256i>(weights), as<__m256i>(inputs)));
}
#endif

}  // namespace sluice::cpu::SLUICE_ISA
