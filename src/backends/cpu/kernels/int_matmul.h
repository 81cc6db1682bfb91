// Matmul with integer-quantized weights. Sums within a sub-block are exact, and sub-blocks are added in
// order, so every tile shape and both ways of reading the codes give the same bits.
#pragma once

#include "backends/cpu/kernels/codes.h"
#include "backends/cpu/kernels/panel.h"

namespace sluice::cpu::SLUICE_ISA {

// Up to this many rows unpack the codes on the fly.
inline constexpr int kCompactRows = 2;

using PanelFloats = Floats[kPanelVectors];

// A plain scale and offset for each sub-block of a panel.
struct DecodedScales {
  const PanelFloats* scales;
  const PanelFloats* offsets;  // or null
};

// Prefetches the next panel, spread evenly over the blocks of all passes through this one.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const Panel& panel, int passes)
      : next_(panel.codes + panel.matrix.panel_bytes),
        due_(next_),
        step_(passes == 0
                  ? 0
                  : tile_count(static_cast<int>(panel.matrix.panel_bytes), passes * panel.matrix.blocks)),
        stream_bytes_(panel.matrix.stream_bytes),
        all_streams_bytes_(stream_bytes_ * panel.matrix.streams) {
    const size_t header_bytes = panel.matrix.header_bytes;
    for (size_t byte = 0; byte < header_bytes; byte += 64) prefetch(panel.header + header_bytes + byte);
  }

  SLUICE_INLINE void advance() {
    for (due_ += step_; next_ < due_; next_ += 64) {
      _Pragma("GCC unroll 1") for (size_t stream = 0; stream < all_streams_bytes_; stream += stream_bytes_)
          prefetch(next_ + stream);
    }
  }

 private:
  const uint8_t* next_;
  const uint8_t* due_;
  size_t step_;
  size_t stream_bytes_;
  size_t all_streams_bytes_;
};

template <Encoding::SubBlockScales kSubBlockScales>
void expand_scales(const Panel& panel, size_t scales_at, size_t sub_block_scales_at, float constant,
                   PanelFloats* out) {
  const int sub_blocks = panel.matrix.blocks * kQuantBlock / panel.matrix.sub_block_size;
  const int sub_blocks_per_group = panel.matrix.group_size / panel.matrix.sub_block_size;
  const uint8_t* sub_block_scales = panel.header + sub_block_scales_at;
  if (kSubBlockScales == Encoding::SubBlockScales::kE4M3) constant *= kE4M3Correction;
  for (int sub_block = 0, group = 0; sub_block < sub_blocks; ++group) {
    PanelFloats scale;
    SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) scale[v] =
        panel.scale(scales_at, group, v) * constant;
    for (const int end = lesser(sub_blocks, sub_block + sub_blocks_per_group); sub_block < end; ++sub_block) {
      SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v, sub_block_scales += kLanes) {
        if constexpr (kSubBlockScales == Encoding::SubBlockScales::kNone) {
          out[sub_block][v] = scale[v];
        } else if constexpr (kSubBlockScales == Encoding::SubBlockScales::kE4M3) {
          out[sub_block][v] = scale[v] * widen_e4m3(sub_block_scales);
        } else {
          const auto bytes = __builtin_convertvector(read<SignedBytes>(sub_block_scales), Ints);
          out[sub_block][v] = scale[v] * (kSubBlockScales == Encoding::SubBlockScales::kInt8
                                              ? __builtin_convertvector(bytes, Floats)
                                              : as<Floats>((bytes & 0xFF) << 23));
        }
      }
    }
  }
}

inline DecodedScales decode_scales(const Panel& panel, PanelFloats* scratch) {
  using enum Encoding::SubBlockScales;
  const PackedMatrix& matrix = panel.matrix;
  const auto decode = matrix.sub_block_scales == kNone   ? expand_scales<kNone>
                      : matrix.sub_block_scales == kInt8 ? expand_scales<kInt8>
                      : matrix.sub_block_scales == kE4M3 ? expand_scales<kE4M3>
                                                         : expand_scales<kE8M0>;
  const float unit = matrix.codebook != nullptr        ? matrix.codebook->unit
                     : matrix.packing == Packing::kFp4 ? 0.5F
                                                       : 1;
  decode(panel, 0, matrix.sub_block_scales_at, unit, scratch);
  PanelFloats* offsets = matrix.offsets ? scratch + 2 * matrix.blocks : nullptr;
  if (offsets != nullptr) decode(panel, matrix.offsets_at, matrix.sub_block_offsets_at, 1, offsets);
  return {scratch, offsets};
}

template <typename Codes, bool kHalfBlocks, int kRows>
class IntTile {
 public:
  static __attribute__((noinline)) void run(const Panel& panel, Codes codes, DecodedScales sub_blocks,
                                            int first_row, PanelPrefetcher& prefetcher) {
    IntTile tile;
    for (int r = 0; r < kRows; ++r) {
      tile.rows_[r] = reinterpret_cast<const InputBlock*>(panel.matmul.inputs[first_row + r]);
    }
    panel.prefetch_outputs(first_row, kRows);
    Totals totals;
    tile.start(sub_blocks.offsets, panel.matrix.blocks, totals);
    if constexpr (kShortSums) {
      // The 16-bit sums need the registers, and a load and a store for each block cost no arithmetic.
      tile.add_blocks(codes, sub_blocks.scales, panel.matrix.blocks, prefetcher, totals);
    } else {
      Totals in_registers;
      each([&](int r, int v) SLUICE_LAMBDA { in_registers[r][v] = totals[r][v]; });
      tile.add_blocks(codes, sub_blocks.scales, panel.matrix.blocks, prefetcher, in_registers);
      each([&](int r, int v) SLUICE_LAMBDA { totals[r][v] = in_registers[r][v]; });
    }
    panel.store_rows(first_row, kRows, totals);
  }

 private:
  using Totals = Floats[kRows][kPanelVectors];
  using Sums = Ints[kRows][kPanelVectors];
  static constexpr int kSubBlocksPerBlock = kHalfBlocks ? 2 : 1;
  static constexpr int kWhole = 2;  // the part of an InputBlock that is neither half

  template <typename Body>
  static SLUICE_INLINE void each(Body body) {
    for_each_sum<kRows, kPanelVectors>(body);
  }

  SLUICE_INLINE void start(const PanelFloats* offsets, int blocks, Totals& totals) const {
    Totals sums = {};
    for (int block = 0; offsets != nullptr && block < blocks; ++block) {
      SLUICE_UNROLL for (int sub_block = 0; sub_block < kSubBlocksPerBlock; ++sub_block, ++offsets) {
        each([&](int r, int v) SLUICE_LAMBDA {
          const float input_sum = rows_[r][block].sums[kHalfBlocks ? sub_block : kWhole];
          sums[r][v] = multiply_add((*offsets)[v], splat(input_sum), sums[r][v]);
        });
      }
    }
    each([&](int r, int v) SLUICE_LAMBDA { totals[r][v] = sums[r][v]; });
  }

  SLUICE_INLINE void add_blocks(Codes codes, const PanelFloats* scales, ptrdiff_t blocks,
                                PanelPrefetcher& prefetcher, Totals& totals) const {
    for (ptrdiff_t block = 0; block < blocks; ++block, codes.next_block(), scales += kSubBlocksPerBlock) {
      prefetcher.advance();
      Sums sums;
      if constexpr (kHalfBlocks) {
        SLUICE_UNROLL for (int half = 0; half < 2; ++half) {
          dot(codes, block, half, sums);
          add_scaled(sums, block, scales[half], totals);
        }
      } else if constexpr (Codes::kWide && kShortSums) {
        Sums second;
        dot(codes, block, 0, sums);
        dot(codes, block, 1, second);
        each([&](int r, int v) SLUICE_LAMBDA { sums[r][v] += second[r][v]; });
        add_scaled(sums, block, *scales, totals);
      } else {
        dot(codes, block, kWhole, sums);
        add_scaled(sums, block, *scales, totals);
      }
    }
  }

  SLUICE_INLINE void dot(const Codes& codes, ptrdiff_t block, int part, Sums& out) const {
    Words sums[kRows][kPanelVectors];
    each([&](int r, int v) SLUICE_LAMBDA { sums[r][v] = splat_word(&rows_[r][block].starts[part]); });
    SLUICE_UNROLL for (int s = 0; s < kSteps; ++s) {
      if (part != kWhole && s / 4 != part) continue;
      Words step[kPanelVectors];
      SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        step[v] = codes.step(s, v) ^ (kSignedWeights && Codes::kWide ? 0x80808080 : 0);
      }
      SLUICE_UNROLL for (int r = 0; r < kRows; ++r)
          dot_row(sums[r], step, splat_word(rows_[r][block].values + 4 * s));
    }
    each([&](int r, int v) SLUICE_LAMBDA { out[r][v] = dot_total(sums[r][v]); });
  }

  SLUICE_INLINE void add_scaled(const Sums& sums, ptrdiff_t block, const PanelFloats& scales,
                                Totals& totals) const {
    each([&](int r, int v) SLUICE_LAMBDA {
      const Floats scale = scales[v] * rows_[r][block].scale;
      totals[r][v] = multiply_add(__builtin_convertvector(sums[r][v], Floats), scale, totals[r][v]);
    });
  }

  const InputBlock* rows_[kRows];
};

template <int kMaxRows, typename Codes>
void run_int_tiles(const Panel& panel, Codes codes, DecodedScales sub_blocks) {
  PanelPrefetcher prefetcher(panel, panel.prefetch_passes(kMaxRows));
  for_each_tile<kMaxRows>(panel.matmul.rows, [&](int first_row, auto rows) SLUICE_LAMBDA {
    constexpr int kRows = decltype(rows)::value;
    if (panel.matrix.sub_block_size == kQuantBlock) {
      IntTile<Codes, false, kRows>::run(panel, codes, sub_blocks, first_row, prefetcher);
    } else {
      IntTile<Codes, true, kRows>::run(panel, codes, sub_blocks, first_row, prefetcher);
    }
  });
}

template <typename Codes>
void matmul_int(const Panel& panel, uint8_t* scratch) {
  // Scales and offsets take up to two entries each for a block, and the expanded codes follow them.
  auto* floats = reinterpret_cast<PanelFloats*>(scratch);
  const DecodedScales sub_blocks = decode_scales(panel, floats);
  const Codes codes{{panel.codes, panel.matrix.stream_bytes}};
  const int blocks = panel.matrix.blocks;
  if constexpr (Codes::kWords == kSteps) {
    run_int_tiles<kIntRows>(panel, codes, sub_blocks);
  } else if (panel.matmul.rows <= kCompactRows) {
    run_int_tiles<kCompactRows>(panel, codes, sub_blocks);
  } else {
    run_int_tiles<kIntRows>(panel, expand(codes, blocks, reinterpret_cast<uint8_t*>(floats + 4 * blocks)),
                            sub_blocks);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
