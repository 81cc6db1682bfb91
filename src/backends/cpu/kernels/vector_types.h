// The compiler's vector types, at the width that the instruction set's header chose.
#pragma once

#include <cstdint>

#define SLUICE_INLINE inline __attribute__((always_inline))
#define SLUICE_LAMBDA __attribute__((always_inline))
#define SLUICE_UNROLL _Pragma("GCC unroll 32")

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kLanes = SLUICE_VECTOR_BYTES / 4;

using Floats = float __attribute__((vector_size(SLUICE_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(SLUICE_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(SLUICE_VECTOR_BYTES)));
using Shorts = uint16_t __attribute__((vector_size(SLUICE_VECTOR_BYTES)));
// One element for each lane of Floats.
using Halves = uint16_t __attribute__((vector_size(SLUICE_VECTOR_BYTES / 2)));
using SignedBytes = int8_t __attribute__((vector_size(SLUICE_VECTOR_BYTES / 4)));

template <typename To, typename From>
SLUICE_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
SLUICE_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <typename T>
SLUICE_INLINE void write(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

}  // namespace sluice::cpu::SLUICE_ISA
