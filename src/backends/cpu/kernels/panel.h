// What every kind of projection does with a panel: find it, read its scales, store its results.
#pragma once

#include "backends/cpu/kernels/float_tile.h"

namespace sluice::cpu::SLUICE_ISA {

struct Panel {
  const Product& product;
  const PackedMatrix& matrix;
  const uint8_t* head;
  const uint8_t* codes;  // in the first plane
  int first_output;

  Panel(const Product& of, int index)
      : product(of),
        matrix(*of.matrix),
        head(matrix.data + index * matrix.head_bytes),
        codes(matrix.data + matrix.planes_at + index * matrix.share_bytes),
        first_output(index * kPanelWidth) {}

  // The hardware keeps ahead of a single pass better than instructions can.
  int passes_to_fetch_over(int tile_rows) const {
    return product.rows > tile_rows ? tile_count(product.rows, tile_rows) : 0;
  }

  // Vector `v` of entry `index` of the scales, or of the offsets.
  SLUICE_INLINE Floats scale(size_t section, int index, int v) const {
    const int position = index * kPanelVectors + v;
    return matrix.f16_scales ? F16Source::vector(head + section, position)
                             : F32Source::vector(head + section, position);
  }

  void store_rows(int first_row, int rows, const Floats (*sums)[kPanelVectors]) const {
    const float* bias = matrix.bias != nullptr ? matrix.bias + first_output : nullptr;
    const int outputs = lesser(kPanelWidth, matrix.rows - first_output);
    const size_t stride = product.output_stride;
    float* out = product.output + first_row * stride + first_output;
    for (int r = 0; r < rows; ++r, out += stride) {
      for_each_vector(outputs, [&](int i, int lanes) SLUICE_LAMBDA {
        const Floats sum = sums[r][i / kLanes];
        store(out + i, bias != nullptr ? sum + load(bias + i, lanes) : sum, lanes);
      });
    }
  }

  // Each row's results go to a line of their own, which the hardware does not foresee.
  SLUICE_INLINE void fetch_outputs(int first_row, int rows) const {
    const float* out = product.output + first_row * product.output_stride + first_output;
    for (int r = 0; r < rows; ++r) __builtin_prefetch(out + r * product.output_stride, 1);
  }
};

}  // namespace sluice::cpu::SLUICE_ISA
