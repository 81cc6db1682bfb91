// Matmul with f32, f16, bf16 or fp8 weights.
#pragma once

#include "backends/cpu/kernels/panel.h"

namespace sluice::cpu::SLUICE_ISA {

template <typename Source, int kRows>
__attribute__((noinline)) void sum_columns(const Panel& panel, int first_row, int first, int end,
                                           Prefetcher& prefetcher, Floats (&out)[kRows][kPanelVectors]) {
  constexpr size_t kLineBytes = kPanelWidth * Source::kBytes;
  const float* rows[kRows];
  for (int r = 0; r < kRows; ++r)
    rows[r] = reinterpret_cast<const float*>(panel.matmul.inputs[first_row + r]);
  Floats sums[kRows][kPanelVectors] = {};
  const Lines lines{panel.codes, panel.matrix.stream_bytes, kLineBytes};
  accumulate<Source>(sums, rows, lines, first, whole_rounds(end), prefetcher);
  for_each_sum<kRows, kPanelVectors>([&](int r, int v) SLUICE_LAMBDA { out[r][v] = sums[r][v]; });
}

// Calls sum_tile(first_row, prefetcher, sums) for each tile of the panel, and stores the sums.
template <typename SumTile>
SLUICE_INLINE void float_panel(const Panel& panel, SumTile sum_tile) {
  Prefetcher prefetcher{{}, panel.prefetch_passes(kFloatRows)};
  for (int stream = 0; stream < kStreams; ++stream) {
    prefetcher.streams[stream] = panel.codes + stream * panel.matrix.stream_bytes + panel.matrix.panel_bytes;
  }
  for_each_tile<kFloatRows>(panel.matmul.rows, [&](int first_row, auto rows) SLUICE_LAMBDA {
    Floats sums[decltype(rows)::value][kPanelVectors];
    panel.prefetch_outputs(first_row, rows.value);
    sum_tile(first_row, prefetcher, sums);
    panel.store_rows(first_row, rows.value, sums);
  });
}

template <typename Source>
void matmul_float(const Panel& panel) {
  float_panel(panel, [&](int first_row, Prefetcher& prefetcher, auto& sums) SLUICE_LAMBDA {
    sum_columns<Source>(panel, first_row, 0, panel.matrix.columns, prefetcher, sums);
  });
}

inline void matmul_e4m3(const Panel& panel) {
  const PackedMatrix& matrix = panel.matrix;
  float_panel(
      panel, [&]<int kRows>(int first_row, Prefetcher& prefetcher, Floats(&totals)[kRows][kPanelVectors]) {
        for_each_sum<kRows, kPanelVectors>([&](int r, int v) SLUICE_LAMBDA { totals[r][v] = Floats{}; });
        for (int first = 0, index = 0; first < matrix.columns; first += matrix.group_size, ++index) {
          Floats sums[kRows][kPanelVectors];
          sum_columns<E4M3Source>(panel, first_row, first, lesser(first + matrix.group_size, matrix.columns),
                                  prefetcher, sums);
          for (int v = 0; v < kPanelVectors; ++v) {
            const Floats scale = panel.scale(0, index, v) * kE4M3Correction;
            for (int r = 0; r < kRows; ++r) totals[r][v] = multiply_add(sums[r][v], scale, totals[r][v]);
          }
        }
      });
}

#ifdef SLUICE_BF16_DOT
inline void to_bf16(const float* x, int count, uint16_t* out) {
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    const auto bits = as<Words>(load(x + i, lanes));
    const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    store(out + i, __builtin_convertvector(rounded, Halves), lanes);
  });
}

template <int kRows>
__attribute__((noinline)) void sum_bf16_pairs(const Panel& panel, int first_row, Prefetcher& prefetcher,
                                              Floats (&out)[kRows][kPanelVectors]) {
  constexpr int kLineBytes = kPanelVectors * sizeof(Words);
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = panel.matmul.inputs[first_row + r];
  Floats sums[kRows][kPanelVectors] = {};
  const Lines lines{panel.codes, panel.matrix.stream_bytes, kLineBytes};
  const int pairs = whole_rounds((panel.matrix.columns + 1) / 2);
  for_each_line<kLineBytes>(
      lines, 0, pairs, prefetcher, [&](ptrdiff_t pair, const uint8_t* line) SLUICE_LAMBDA {
        for_each_sum<kRows, kPanelVectors>([&](int r, int v) SLUICE_LAMBDA {
          sums[r][v] =
              bf16_dot(sums[r][v], read<Words>(line + v * sizeof(Words)), splat_word(rows[r] + 4 * pair));
        });
      });
  for_each_sum<kRows, kPanelVectors>([&](int r, int v) SLUICE_LAMBDA { out[r][v] = sums[r][v]; });
}

inline void matmul_bf16_pairs(const Panel& panel) {
  float_panel(panel, [&](int first_row, Prefetcher& prefetcher, auto& sums)
                         SLUICE_LAMBDA { sum_bf16_pairs(panel, first_row, prefetcher, sums); });
}
#endif

}  // namespace sluice::cpu::SLUICE_ISA
