// Dynamic quantization of activations to int8.
//
// Without a dot product instruction, most of an int8 kernel's work is widening 16-bit sums before they can
// overflow. So with kShortSums the scale is chosen to rule overflow out, whatever the weights:
//
// - Two neighbours sum to at most 128 in magnitude, so their products with unsigned weights never saturate.
// - The eight inputs of half a block that go into one 16-bit sum have magnitudes that total at most 255,
//   so their sum with signed weights fits. It may wrap on the way, harmlessly.
//
// That costs under a bit of precision on evenly spread inputs, and less on a block with an outlier.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace sluice::cpu::SLUICE_ISA {

// Two steps of a block, at any vector width.
using EightFloats = float __attribute__((vector_size(32)));
using EightInts = int32_t __attribute__((vector_size(32)));
using EightBytes = int8_t __attribute__((vector_size(8)));

SLUICE_INLINE EightFloats magnitudes(EightFloats x) { return as<EightFloats>(as<EightInts>(x) & 0x7FFFFFFF); }

template <typename Eight>
SLUICE_INLINE Eight neighbour_sums(Eight x) {
  return x + __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6);
}

// Of half a block: element 0 totals the inputs of a lane's low 16-bit sum, and element 2 those of its high
// one.
template <typename Eight>
SLUICE_INLINE Eight short_sums(Eight first, Eight second) {
  const Eight pairs = neighbour_sums(first + second);
  return pairs + __builtin_shufflevector(pairs, pairs, 4, 5, 6, 7, 0, 1, 2, 3);
}

// The magnitude that becomes 127. Rounding adds up to a half to each input, hence 127 and 251.
SLUICE_INLINE float block_bound(const EightFloats (&x)[4]) {
  EightFloats bound{};
  SLUICE_UNROLL for (int i = 0; i < 4; i += 2) {
    const EightFloats first = magnitudes(x[i]);
    const EightFloats second = magnitudes(x[i + 1]);
    bound = greater(bound, greater(first, second));
    if constexpr (kShortSums) {
      bound = greater(bound, greater(magnitudes(neighbour_sums(x[i])), magnitudes(neighbour_sums(x[i + 1]))));
      bound = greater(bound, short_sums(first, second) * (127.0F / 251));
    }
  }
  return lane_max(bound);
}

SLUICE_INLINE void quantize_block(const float* source, int zero, InputBlock& out) {
  EightFloats x[4];
  SLUICE_UNROLL for (int i = 0; i < 4; ++i) x[i] = load<EightFloats>(source + 8 * i);
  const float bound = greater(1e-30F, block_bound(x));
  const float inverse = 127 / bound;
  const float scale = out.scale = bound / 127;

  EightInts rounded[4];
  SLUICE_UNROLL for (int i = 0; i < 4; ++i) {
    rounded[i] = as<EightInts>(x[i] * inverse + kRounder) << 24 >> 24;
    write(out.values + 8 * i, __builtin_convertvector(rounded[i], EightBytes));
  }

  EightInts sums[3] = {short_sums(rounded[0], rounded[1]), short_sums(rounded[2], rounded[3])};
  sums[2] = sums[0] + sums[1];
  SLUICE_UNROLL for (int part = 0; part < 3; ++part) {
    const int low = sums[part][0];
    const int high = sums[part][2];
    out.sums[part] = scale * static_cast<float>(low + high);
    out.starts[part] = kShortSums ? ((-zero * low) & 0xFFFF) | (-zero * high) << 16 : -zero * (low + high);
  }
}

inline void quantize_int8(const float* x, int count, int zero, InputBlock* out) {
  if (kSignedWeights && zero == 128) zero = 0;
  for (; count > 0; count -= kQuantBlock, x += kQuantBlock, ++out) {
    float padded[kQuantBlock];
    if (count < kQuantBlock) {
      for (int i = 0; i < kQuantBlock; ++i) padded[i] = i < count ? x[i] : 0;
    }
    quantize_block(count < kQuantBlock ? padded : x, zero, *out);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
