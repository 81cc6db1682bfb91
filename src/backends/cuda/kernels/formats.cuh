// Turns a record of packed weights (gemm.h) into `mma` operands, in registers.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/gemm.h"

namespace sluice::cuda {

// One lane's part of a record. Step s covers columns 16s to 16s + 15. There lane 4g + t has four pairs of
// weights: columns 2t and 2t + 1 of row g, the same of row g + 8, and then both again 8 columns on.
template <Format kFormat>
class RecordReader {
 public:
  static constexpr Dtype kType = kFormat == Format::kF16 ? Dtype::kF16 : Dtype::kBF16;

  RecordReader() = default;

  SLUICE_DEVICE RecordReader(const char* record, int lane) : record_(record), lane_(lane) {
    if constexpr (kBits < 16) {
#pragma unroll
      for (int i = 0; i < (kBits == 8 ? 2 : 1); ++i) {
        const uint4 four = vector(i);
        words_[4 * i] = four.x, words_[4 * i + 1] = four.y, words_[4 * i + 2] = four.z,
                   words_[4 * i + 3] = four.w;
      }
#pragma unroll
      for (int i = 0; i < kHighBits; ++i)
        words_[4 + i] = reinterpret_cast<const uint32_t*>(record + 512)[i * kWarpSize + lane];
    }
  }

  // All lanes of a warp must call it together.
  SLUICE_DEVICE uint4 fragment(int step, const RecordLayout& layout) const {
    if constexpr (kBits == 16) {
      return vector(step);
    } else {
      const uint2 both = scales_and_offsets(step, layout);
      const uint32_t scales[] = {__byte_perm(both.x, 0, 0x1010), __byte_perm(both.x, 0, 0x3232)};
      const uint32_t offsets[] = {__byte_perm(both.y, 0, 0x1010), __byte_perm(both.y, 0, 0x3232)};
      const auto weights = [&](int pair) {
        return fma_bf16x2(values(step, pair, layout), scales[pair % 2], offsets[pair % 2]);
      };
      return {weights(0), weights(1), weights(2), weights(3)};
    }
  }

 private:
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kHighBits = kBits == 5 || kBits == 6 ? kBits - 4 : 0;

  // Pairs of bf16.
  static constexpr uint32_t kOnes = 0x3F803F80;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kPlus128 = 0x43004300;  // its last 7 bits count in ones
  static constexpr uint32_t kTwoTo120 = 0x7B807B80;
  static constexpr uint32_t kTwoTo126 = 0x7E807E80;

  SLUICE_DEVICE uint4 vector(int index) const {
    return reinterpret_cast<const uint4*>(record_)[index * kWarpSize + lane_];
  }

  // Moves bit `from` to bit `to`.
  static SLUICE_DEVICE uint32_t moved(uint32_t word, int from, int to) {
    return from > to ? word >> (from - to) : word << (to - from);
  }

  // (word & mask) | bits, which the compiler makes two instructions of when both are constants.
  static SLUICE_DEVICE uint32_t masked_or(uint32_t word, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
  }

  // Each has row g's in its low half, and row g + 8's in its high half.
  SLUICE_DEVICE uint2 scales_and_offsets(int step, const RecordLayout& layout) const {
    const int index = (step >> layout.scale_shift) * 8 + lane_ / 4;
    const char* scales = record_ + code_bytes(kFormat);
    if constexpr (kFormat == Format::kFp4) {
      const uint32_t bytes = __byte_perm(reinterpret_cast<const uint16_t*>(scales)[index], 0, 0x4140);
      return {fma_bf16x2(bytes << (layout.e8m0_scales ? 7 : 4), layout.e8m0_scales ? kOnes : kTwoTo120, 0),
              0};
    } else {
      const auto* words = reinterpret_cast<const uint32_t*>(scales) + index;
      constexpr bool kMayHaveOffsets = kFormat != Format::kE4M3 && kFormat != Format::kIq4;
      return {layout.has_scales ? words[0] : kOnes,
              kMayHaveOffsets && layout.has_offsets ? words[kWarpSize >> layout.scale_shift] : 0};
    }
  }

  // The exact values of two codes. A narrow float is placed in a bf16's low exponent bits, and then rebiased.
  SLUICE_DEVICE uint32_t values(int step, int pair, const RecordLayout& layout) const {
    if constexpr (kFormat == Format::kE4M3) {
      const uint32_t word = words_[2 * step + pair / 2];
      const int at = pair % 2 * 8;
      return fma_bf16x2(masked_or(moved(word, at, 4), 0x07F007F0, moved(word, at + 7, 15) & kSigns),
                        kTwoTo120, 0);
    } else if constexpr (kFormat == Format::kUint8) {
      // 128 + the low 7 bits, less 128 where the top bit is set and 256 where it is not.
      const uint32_t word = words_[2 * step + pair / 2] >> pair % 2 * 8;
      return fma_bf16x2(masked_or(word, 0x007F007F, kPlus128), kOnes,
                        masked_or(~word, 0x00800080, kPlus128 | kSigns));
    } else if constexpr (kFormat == Format::kFp4) {
      const uint32_t signs = moved(words_[step], 4 * pair + 3, 15) & kSigns;
      return fma_bf16x2(masked_or(moved(words_[step], 4 * pair, 6), 0x01C001C0, signs), kTwoTo126, 0);
    } else if constexpr (kFormat == Format::kIq4) {
      // Lanes i and i + 16 hold the value of code i, so the shuffle's own masking extracts the code.
      const uint64_t table = lane_index() % 16 < 8 ? 0xF6EADDCFBFAD9881 : 0x7159453526190D01;
      const uint32_t own = __float_as_uint(static_cast<int8_t>(table >> lane_index() % 8 * 8));
      return __byte_perm(__shfl_sync(kAllLanes, own, words_[step] >> 4 * pair),
                         __shfl_sync(kAllLanes, own, words_[step] >> (16 + 4 * pair)), 0x7632);
    } else {
      uint32_t biased = masked_or(words_[step] >> 4 * pair, 0x000F000F, kPlus128);
      if constexpr (kHighBits > 0) {
        const int bit = (4 * step + pair) * kHighBits;
        biased = masked_or(moved(words_[4 + bit / 16], bit % 16, 4), kHighBits == 1 ? 0x00100010 : 0x00300030,
                           biased);
      }
      return fma_bf16x2(biased, kOnes, (kPlus128 | kSigns) + layout.zero * 0x00010001);
    }
  }

  const char* record_;
  int lane_;
  uint32_t words_[8];
};

}  // namespace sluice::cuda
