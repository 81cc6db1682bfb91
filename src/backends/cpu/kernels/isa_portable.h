// The primitives that the kernels are written in, for any CPU. The other isa_ headers give the same names.
#pragma once

#define SLUICE_VECTOR_BYTES 16
#include "backends/cpu/kernels/vector_types.h"

namespace sluice::cpu::SLUICE_ISA {

// A tile is kPanelVectors vectors of outputs by up to kFloatRows or kIntRows rows, all held in registers.
inline constexpr int kPanelVectors = 2;
inline constexpr int kFloatRows = 4;
inline constexpr int kIntRows = 2;
// The same for attention.
inline constexpr int kQueryRows = 4;
inline constexpr int kQueryVectors = 2;
// Whether dot_step keeps two 16-bit sums in a lane, rather than one of 32 bits.
inline constexpr bool kShortSums = true;
// Whether dot_step takes weights as signed, rather than unsigned.
inline constexpr bool kSignedWeights = false;

// Keeps the compiler from reordering a chain of integer sums, which makes it spill registers.
SLUICE_INLINE void pin(Words&) {}

SLUICE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

SLUICE_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// For finite values, like narrow.
SLUICE_INLINE Floats widen(Halves halves) {
  const auto bits = __builtin_convertvector(halves, Words);
  const auto magnitude = as<Floats>((bits & 0x7FFF) << 13) * 0x1p112F;
  return as<Floats>(as<Words>(magnitude) | (bits & 0x8000) << 16);
}

SLUICE_INLINE Halves narrow(Floats values) {
  const Words magnitude = as<Words>(values) & 0x7FFFFFFF;
  const Words subnormal = as<Words>(as<Floats>(magnitude) + 0.5F) & 0x7FF;
  const Words normal = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Words bits = (magnitude < 0x38800000 ? subnormal : normal) | ((as<Words>(values) >> 16) & 0x8000);
  return __builtin_convertvector(bits, Halves);
}

// Each byte of `nibbles` picks one of the table's 16.
SLUICE_INLINE Words look_up(const uint8_t* table, Words nibbles) {
  uint8_t bytes[sizeof(Words)];
  write(bytes, nibbles);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<Words>(bytes);
}

// Adds to each lane the products of its four weights with the four signed inputs that every lane has.
SLUICE_INLINE Words dot_step(Words sums, Words weights, Words inputs) {
  using SignedShorts = int16_t __attribute__((vector_size(SLUICE_VECTOR_BYTES)));
  const auto even = as<Shorts>(as<SignedShorts>(as<Shorts>(inputs) << 8) >> 8);
  const auto odd = as<Shorts>(as<SignedShorts>(inputs) >> 8);
  return as<Words>(as<Shorts>(sums) + (as<Shorts>(weights) & 0xFF) * even + (as<Shorts>(weights) >> 8) * odd);
}

SLUICE_INLINE Ints dot_total(Words sums) { return (as<Ints>(sums << 16) >> 16) + (as<Ints>(sums) >> 16); }

// Adds to each lane the products of its two signed 16-bit weights and two inputs. kShortSums needs it.
// Attention uses it too where it is an instruction, which SLUICE_INT16_DOT says.
SLUICE_INLINE Words int16_dot(Words sums, Words weights, Words inputs) {
  return sums + as<Words>((as<Ints>(weights << 16) >> 16) * (as<Ints>(inputs << 16) >> 16)) +
         as<Words>((as<Ints>(weights) >> 16) * (as<Ints>(inputs) >> 16));
}

}  // namespace sluice::cpu::SLUICE_ISA
