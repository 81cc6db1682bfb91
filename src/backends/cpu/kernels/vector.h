// Vector arithmetic over the primitives of whichever instruction set this file is compiled for. Nothing under
// kernels/ calls a template or inline function from outside that set's namespace: see kernels.h.
#pragma once

#if defined(__AVX512VNNI__) && !defined(SLUICE_PORTABLE)
#include "backends/cpu/kernels/isa_avx512.h"
#elif defined(__AVX2__) && !defined(SLUICE_PORTABLE)
#include "backends/cpu/kernels/isa_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(SLUICE_PORTABLE)
#include "backends/cpu/kernels/isa_neon.h"
#else
#include "backends/cpu/kernels/isa_portable.h"
#endif

#include "backends/cpu/kernels.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kPanelWidth = kPanelVectors * kLanes;
inline constexpr float kLog2E = 1.44269504089F;

// For scalars and vectors alike. Both give `b` when either is NaN.
template <typename T>
SLUICE_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
SLUICE_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

SLUICE_INLINE Floats splat(float value) { return value - Floats{}; }

SLUICE_INLINE Words splat_word(const void* source) { return read<uint32_t>(source) + Words{}; }

// The first `count` lanes; the others are zero.
template <typename Vector = Floats>
SLUICE_INLINE Vector load(const float* source, int count = sizeof(Vector) / sizeof(float)) {
  Vector vector{};
  __builtin_memcpy(&vector, source, count * sizeof(float));
  return vector;
}

template <typename Element, typename Vector>
SLUICE_INLINE void store(Element* target, Vector vector, int count = kLanes) {
  __builtin_memcpy(target, &vector, count * sizeof(Element));
}

// Calls body(index, lanes) over `count` elements. The tail goes through the same arithmetic as the rest.
template <typename Body>
SLUICE_INLINE void for_each_vector(int count, Body body) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, count - index);
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>) for a count from 1 to kMax.
template <int kMax, typename Body>
SLUICE_INLINE void with_constant(int count, Body body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(Constant<kMax>{});
}

SLUICE_INLINE int tile_count(int rows, int max_rows) { return (rows + max_rows - 1) / max_rows; }

// Calls body(first_row, Constant<rows>) over tiles of nearly equal size: a lone last row would run at a
// fraction of the speed.
template <int kMaxRows, typename Body>
SLUICE_INLINE void for_each_tile(int rows, Body body) {
  for (int first = 0, tiles = tile_count(rows, kMaxRows); tiles > 0; --tiles) {
    const int size = tile_count(rows - first, tiles);
    with_constant<kMaxRows>(size, [&](auto constant) SLUICE_LAMBDA { body(first, constant); });
    first += size;
  }
}

SLUICE_INLINE float lane_sum(Floats vector) {
  SLUICE_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    SLUICE_UNROLL for (int lane = 0; lane < half; ++lane) vector[lane] += vector[lane + half];
  }
  return vector[0];
}

template <typename Vector>
SLUICE_INLINE float lane_max(Vector vector) {
  SLUICE_UNROLL for (int half = sizeof(Vector) / sizeof(float) / 2; half > 0; half /= 2) {
    SLUICE_UNROLL for (int lane = 0; lane < half; ++lane) {
      vector[lane] = greater<float>(vector[lane], vector[lane + half]);
    }
  }
  return vector[0];
}

// Adding this rounds a small float to an integer, which is then in its low bits.
inline constexpr float kRounder = 0x1.8p23F;

// 2^x for x up to 127, within 2e-7. It is exactly 1 at 0, and exactly 0 from -127 down.
SLUICE_INLINE Floats exp2(Floats x) {
  x = greater(splat(-127), x);
  const Floats rounded = x + (kRounder + 127);
  const Floats fraction = x - (rounded - (kRounder + 127));
  Floats power = splat(1.32647273e-3F);
  power = multiply_add(power, fraction, splat(9.67151299e-3F));
  power = multiply_add(power, fraction, splat(5.55073358e-2F));
  power = multiply_add(power, fraction, splat(2.40222424e-1F));
  power = multiply_add(power, fraction, splat(6.93147004e-1F));
  power = multiply_add(power, fraction, splat(1));
  return power * as<Floats>(as<Words>(rounded) << 23);
}

SLUICE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp2(lesser(splat(120), x * -kLog2E))); }

SLUICE_INLINE Floats tanh(Floats x) { return 2.0F * sigmoid(2.0F * x) - 1.0F; }

// Finite, even for NaN.
SLUICE_INLINE Floats within_f16(Floats x) {
  constexpr float kLargest = 65504;
  return greater(lesser(x, splat(kLargest)), splat(-kLargest));
}

// kE4M3Correction times too small.
SLUICE_INLINE Floats widen_e4m3(const uint8_t* codes) {
  return widen((__builtin_convertvector(read<SignedBytes>(codes), Halves) << 7) & 0xBF80);
}

}  // namespace sluice::cpu::SLUICE_ISA
