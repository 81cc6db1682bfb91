// Projections whose weights are integer codes. Sums within a group are exact, and groups are added in order,
// so every tile shape and both ways of reading the codes give the same bits.
#pragma once

#include "backends/cpu/kernels/codes.h"
#include "backends/cpu/kernels/panel.h"

namespace sluice::cpu::SLUICE_ISA {

// Up to this many rows read compact codes in place.
inline constexpr int kCompactRows = 2;

using PanelFloats = Floats[kPanelVectors];

// A plain scale and offset for each group of a panel.
struct GroupScales {
  const PanelFloats* scales;
  const PanelFloats* offsets;  // or null
};

// Fetches the next panel a little for each block, over all the passes that are made through this one.
class NextPanel {
 public:
  NextPanel(const Panel& panel, int passes)
      : next_(panel.codes + panel.matrix.share_bytes),
        due_(next_),
        step_(passes == 0
                  ? 0
                  : tile_count(static_cast<int>(panel.matrix.share_bytes), passes * panel.matrix.blocks)),
        plane_bytes_(panel.matrix.plane_bytes),
        all_planes_bytes_(plane_bytes_ * panel.matrix.planes) {
    const size_t head_bytes = panel.matrix.head_bytes;
    for (size_t byte = 0; byte < head_bytes; byte += 64) fetch(panel.head + head_bytes + byte);
  }

  SLUICE_INLINE void advance() {
    for (due_ += step_; next_ < due_; next_ += 64) {
      _Pragma("GCC unroll 1") for (size_t plane = 0; plane < all_planes_bytes_; plane += plane_bytes_)
          fetch(next_ + plane);
    }
  }

 private:
  const uint8_t* next_;
  const uint8_t* due_;
  size_t step_;
  size_t plane_bytes_;
  size_t all_planes_bytes_;
};

template <Encoding::Factors kFactors>
void multiply_out(const Panel& panel, size_t scales_at, size_t factors_at, float constant, PanelFloats* out) {
  const int groups = panel.matrix.blocks * kBlock / panel.matrix.group;
  const int groups_in_span = panel.matrix.span / panel.matrix.group;
  const uint8_t* factors = panel.head + factors_at;
  if (kFactors == Encoding::Factors::kE4M3) constant *= kE4M3Shortfall;
  for (int group = 0, span = 0; group < groups; ++span) {
    PanelFloats scale;
    SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) scale[v] =
        panel.scale(scales_at, span, v) * constant;
    for (const int end = lesser(groups, group + groups_in_span); group < end; ++group) {
      SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v, factors += kLanes) {
        if constexpr (kFactors == Encoding::Factors::kNone) {
          out[group][v] = scale[v];
        } else if constexpr (kFactors == Encoding::Factors::kE4M3) {
          out[group][v] = scale[v] * widen_e4m3(factors);
        } else {
          const auto bytes = __builtin_convertvector(read<SignedBytes>(factors), Ints);
          out[group][v] =
              scale[v] * (kFactors == Encoding::Factors::kInt8 ? __builtin_convertvector(bytes, Floats)
                                                               : as<Floats>((bytes & 0xFF) << 23));
        }
      }
    }
  }
}

inline GroupScales decode_scales(const Panel& panel, PanelFloats* scratch) {
  using enum Encoding::Factors;
  const PackedMatrix& matrix = panel.matrix;
  const auto decode = matrix.factors == kNone   ? multiply_out<kNone>
                      : matrix.factors == kInt8 ? multiply_out<kInt8>
                      : matrix.factors == kE4M3 ? multiply_out<kE4M3>
                                                : multiply_out<kE8M0>;
  decode(panel, 0, matrix.factors_at, matrix.packing == Packing::kFp4 ? 0.5F : 1, scratch);
  PanelFloats* offsets = matrix.offsets ? scratch + 2 * matrix.blocks : nullptr;
  if (offsets != nullptr) decode(panel, matrix.offsets_at, matrix.offset_factors_at, 1, offsets);
  return {scratch, offsets};
}

template <typename Codes, bool kHalfGroups, int kRows>
class IntTile {
 public:
  static __attribute__((noinline)) void run(const Panel& panel, Codes codes, GroupScales groups,
                                            int first_row, NextPanel& next_panel) {
    IntTile tile;
    for (int r = 0; r < kRows; ++r) {
      tile.rows_[r] = reinterpret_cast<const InputBlock*>(panel.product.inputs[first_row + r]);
    }
    panel.fetch_outputs(first_row, kRows);
    Totals totals;
    tile.start(groups.offsets, panel.matrix.blocks, totals);
    if constexpr (kShortSums) {
      // The 16-bit sums need the registers, and a load and a store for each block cost no arithmetic.
      tile.add_blocks(codes, groups.scales, panel.matrix.blocks, next_panel, totals);
    } else {
      Totals in_registers;
      each([&](int r, int v) SLUICE_LAMBDA { in_registers[r][v] = totals[r][v]; });
      tile.add_blocks(codes, groups.scales, panel.matrix.blocks, next_panel, in_registers);
      each([&](int r, int v) SLUICE_LAMBDA { totals[r][v] = in_registers[r][v]; });
    }
    panel.store_rows(first_row, kRows, totals);
  }

 private:
  using Totals = Floats[kRows][kPanelVectors];
  using Sums = Ints[kRows][kPanelVectors];
  static constexpr int kGroupsInBlock = kHalfGroups ? 2 : 1;
  static constexpr int kWhole = 2;  // the part of an InputBlock that is neither half

  template <typename Body>
  static SLUICE_INLINE void each(Body body) {
    for_each_sum<kRows, kPanelVectors>(body);
  }

  SLUICE_INLINE void start(const PanelFloats* offsets, int blocks, Totals& totals) const {
    Totals sums = {};
    for (int block = 0; offsets != nullptr && block < blocks; ++block) {
      SLUICE_UNROLL for (int group = 0; group < kGroupsInBlock; ++group, ++offsets) {
        each([&](int r, int v) SLUICE_LAMBDA {
          const float input_sum = rows_[r][block].sums[kHalfGroups ? group : kWhole];
          sums[r][v] = multiply_add((*offsets)[v], splat(input_sum), sums[r][v]);
        });
      }
    }
    each([&](int r, int v) SLUICE_LAMBDA { totals[r][v] = sums[r][v]; });
  }

  SLUICE_INLINE void add_blocks(Codes codes, const PanelFloats* scales, ptrdiff_t blocks,
                                NextPanel& next_panel, Totals& totals) const {
    for (ptrdiff_t block = 0; block < blocks; ++block, codes.next_block(), scales += kGroupsInBlock) {
      next_panel.advance();
      Sums sums;
      if constexpr (kHalfGroups) {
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
      SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Words inputs = splat_word(rows_[r][block].values + 4 * s);
        SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = dot_step(sums[r][v], step[v], inputs);
          pin(sums[r][v]);
        }
      }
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
void run_int_tiles(const Panel& panel, Codes codes, GroupScales groups) {
  NextPanel next_panel(panel, panel.passes_to_fetch_over(kMaxRows));
  for_each_tile<kMaxRows>(panel.product.rows, [&](int first_row, auto rows) SLUICE_LAMBDA {
    constexpr int kRows = decltype(rows)::value;
    if (panel.matrix.group == kBlock) {
      IntTile<Codes, false, kRows>::run(panel, codes, groups, first_row, next_panel);
    } else {
      IntTile<Codes, true, kRows>::run(panel, codes, groups, first_row, next_panel);
    }
  });
}

template <typename Codes>
void multiply_codes(const Panel& panel, uint8_t* scratch) {
  // Scales and offsets take up to two entries each for a block, and the expanded codes follow them.
  auto* floats = reinterpret_cast<PanelFloats*>(scratch);
  const GroupScales groups = decode_scales(panel, floats);
  const Codes codes{{panel.codes, panel.matrix.plane_bytes}};
  const int blocks = panel.matrix.blocks;
  if constexpr (Codes::kWords == kSteps) {
    run_int_tiles<kIntRows>(panel, codes, groups);
  } else if (panel.product.rows <= kCompactRows) {
    run_int_tiles<kCompactRows>(panel, codes, groups);
  } else {
    run_int_tiles<kIntRows>(panel, expand(codes, blocks, reinterpret_cast<uint8_t*>(floats + 4 * blocks)),
                            groups);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
