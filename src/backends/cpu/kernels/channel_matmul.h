// Matmul with int8 weights that have one scale for each channel, as in W8A8. A row's sum is an exact integer,
// so every tile shape gives the same bits. It may wrap on the way, harmlessly.
#pragma once

#include "backends/cpu/kernels/float_matmul.h"
#include "backends/cpu/kernels/token_inputs.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kWordLineBytes = kPanelVectors * sizeof(Words);

SLUICE_INLINE Words channel_weights(const uint8_t* line, int v) {
  return read<Words>(line + v * sizeof(Words)) ^ (kSignedWeights ? 0x80808080 : 0);
}

// Cancels the weights' zero point, for inputs with this sum.
SLUICE_INLINE Words start_for(int32_t sum) {
  return Words{} - (kSignedWeights ? 0 : 128 * static_cast<uint32_t>(sum));
}

template <int kRows>
__attribute__((noinline)) void sum_channels(const Panel& panel, int first_row, Prefetcher& prefetcher,
                                            Words (&out)[kRows][kPanelVectors]) {
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = panel.matmul.inputs[first_row + r] + sizeof(TokenHeader);
  const int steps = panel.matrix.blocks * kQuantBlock / 4;
  Words sums[kRows][kPanelVectors] = {};
  const auto add_step = [&](ptrdiff_t step, const uint8_t* line) SLUICE_LAMBDA {
    Words weights[kPanelVectors];
    SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = channel_weights(line, v);
    SLUICE_UNROLL for (int r = 0; r < kRows; ++r) dot_row(sums[r], weights, splat_word(rows[r] + 4 * step));
  };
  const Lines lines{panel.codes, panel.matrix.stream_bytes, kWordLineBytes};
  if constexpr (kShortSums) {
    static_assert(kStreams * 4 == kHalfBlock, "a round of lines is one 16-bit sum");
    for_each_sum<kRows, kPanelVectors>([&](int r, int v) SLUICE_LAMBDA { out[r][v] = Words{}; });
    for_each_line<kWordLineBytes>(lines, 0, steps, prefetcher, add_step, [&](ptrdiff_t step) SLUICE_LAMBDA {
      SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Words multipliers = splat_word(rows[r] + (4 * ptrdiff_t{steps} + step));
        SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          out[r][v] = int16_dot(out[r][v], sums[r][v], multipliers);
          sums[r][v] = Words{};
        }
      }
    });
  } else {
    for_each_line<kWordLineBytes>(lines, 0, steps, prefetcher, add_step);
    for_each_sum<kRows, kPanelVectors>([&](int r, int v) SLUICE_LAMBDA { out[r][v] = sums[r][v]; });
  }
}

// Adds a token's outliers and the scales to its sums.
SLUICE_INLINE void finish_token(const Panel& panel, const uint8_t* token, const Words (&sums)[kPanelVectors],
                                Floats (&out)[kPanelVectors]) {
  const auto header = read<TokenHeader>(token);
  Words high[kPanelVectors];
  SLUICE_UNROLL for (Words& sum : high) sum = start_for(header.outliers_sum);
  const uint8_t* outliers = token + sizeof(TokenHeader) + panel.matrix.blocks * kQuantBlock;
  for (int i = 0; !kShortSums && i < header.outliers; ++i, outliers += sizeof(Outlier)) {
    const size_t step = read<uint32_t>(outliers + offsetof(Outlier, step));
    const uint8_t* line =
        panel.codes + step % kStreams * panel.matrix.stream_bytes + step / kStreams * kWordLineBytes;
    SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      high[v] = dot_step(high[v], channel_weights(line, v), splat_word(outliers + offsetof(Outlier, inputs)));
    }
  }
  SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    Floats total = __builtin_convertvector(as<Ints>(sums[v] + start_for(header.sum)), Floats);
    if constexpr (!kShortSums)
      total =
          multiply_add(__builtin_convertvector(as<Ints>(high[v]), Floats), splat(kOutlierMultiplier), total);
    total *= panel.scale(0, 0, v);
    if (panel.matrix.offsets) {
      const auto sum = static_cast<float>(header.sum + kOutlierMultiplier * header.outliers_sum);
      total = multiply_add(panel.scale(panel.matrix.offsets_at, 0, v), splat(sum), total);
    }
    out[v] = total * header.scale;
  }
}

inline void matmul_channel(const Panel& panel) {
  float_panel(panel,
              [&]<int kRows>(int first_row, Prefetcher& prefetcher, Floats(&out)[kRows][kPanelVectors]) {
                Words sums[kRows][kPanelVectors];
                sum_channels(panel, first_row, prefetcher, sums);
                _Pragma("GCC unroll 1") for (int r = 0; r < kRows; ++r)
                    finish_token(panel, panel.matmul.inputs[first_row + r], sums[r], out[r]);
              });
}

}  // namespace sluice::cpu::SLUICE_ISA
