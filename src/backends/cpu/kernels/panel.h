// The part of a matmul that all weight formats share: a panel's address, scales and output.
#pragma once

#include "backends/cpu/kernels/float_tile.h"

namespace sluice::cpu::SLUICE_ISA {

// Adds one step of a row's inputs, times the panel's weights, to the row's integer sums.
SLUICE_INLINE void dot_row(Words (&sums)[kPanelVectors], const Words (&weights)[kPanelVectors],
                           Words inputs) {
  SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v] = dot_step(sums[v], weights[v], inputs);
  SLUICE_UNROLL for (Words& sum : sums) pin(sum);
}

struct Panel {
  const MatMul& matmul;
  const PackedMatrix& matrix;
  const uint8_t* header;
  const uint8_t* codes;  // in the first stream
  int first_output;

  Panel(const MatMul& of, int index)
      : matmul(of),
        matrix(*of.matrix),
        header(matrix.data + index * matrix.header_bytes),
        codes(matrix.data + matrix.streams_at + index * matrix.panel_bytes),
        first_output(index * kPanelWidth) {}

  // For a single pass, the hardware prefetcher beats software prefetching, unless the arithmetic takes about
  // as long as the reading. With 256-bit vectors, it does from three rows.
  int prefetch_passes(int tile_rows) const {
    return matmul.rows > (kLanes == 8 ? 2 : tile_rows) ? tile_count(matmul.rows, tile_rows) : 0;
  }

  // Vector `v` of entry `index` of the scales, or of the offsets.
  SLUICE_INLINE Floats scale(size_t section, int index, int v) const {
    const int position = index * kPanelVectors + v;
    return matrix.f16_scales ? F16Source::vector(header + section, position)
                             : F32Source::vector(header + section, position);
  }

  void store_rows(int first_row, int rows, const Floats (*sums)[kPanelVectors]) const {
    const float* bias = matrix.bias != nullptr ? matrix.bias + first_output : nullptr;
    const int outputs = lesser(kPanelWidth, matrix.rows - first_output);
    const size_t stride = matmul.output_stride;
    float* out = matmul.output + first_row * stride + first_output;
    for (int r = 0; r < rows; ++r, out += stride) {
      for_each_vector(outputs, [&](int i, int lanes) SLUICE_LAMBDA {
        const Floats sum = sums[r][i / kLanes];
        store(out + i, bias != nullptr ? sum + load(bias + i, lanes) : sum, lanes);
      });
    }
  }

  // Each row's results go to another cache line, which the hardware prefetcher does not predict.
  SLUICE_INLINE void prefetch_outputs(int first_row, int rows) const {
    const float* out = matmul.output + first_row * matmul.output_stride + first_output;
    for (int r = 0; r < rows; ++r) __builtin_prefetch(out + r * matmul.output_stride, 1);
  }
};

}  // namespace sluice::cpu::SLUICE_ISA
