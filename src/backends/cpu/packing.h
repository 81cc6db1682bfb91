// Lays a matrix out in panels, as kernels.h describes them.
#pragma once

#include <vector>

#include "backends/cpu/kernels.h"

namespace sluice::cpu {

// The number format in which a packed matrix takes its activations.
struct InputFormat {
  // All but the first are padded with zeros to whole blocks.
  enum class Kind { kF32, kPaddedF32, kBF16, kBlocks, kToken };
  Kind kind = Kind::kF32;
  int zero = 0;  // with kBlocks

  auto operator<=>(const InputFormat&) const = default;

  size_t row_bytes(int columns) const;
  void convert(const Kernels& kernels, const float* row, int columns, uint8_t* out) const;
};

// The layout alone: `data` and `bias` are left null. `bf16_inputs` allows the bf16 dot product.
PackedMatrix plan_packing(const Matrix& matrix, const Kernels& kernels, bool bf16_inputs);

size_t packed_bytes(const PackedMatrix& packed);

InputFormat input_format(const Matrix& matrix, const PackedMatrix& packed);

// Writes panels [first, end) into zeroed memory.
void pack_panels(const Matrix& matrix, const PackedMatrix& packed, const Kernels& kernels, int first,
                 int end);

}  // namespace sluice::cpu
