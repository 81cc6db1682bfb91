// From any Encoding to the records of kernels/gemm.h.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/kernels/gemm.h"
#include "graph/matrix.h"

namespace sluice::cuda {

struct Packing {
  RecordLayout layout{.bytes = code_bytes(Format::kBF16)};
  Dtype input = Dtype::kBF16;  // what the weights multiply

  bool operator==(const Packing&) const = default;

  int packed_columns(int columns) const { return input == Dtype::kSplit ? 3 * columns : columns; }
  // Of the records of 16 rows.
  size_t band_bytes(int columns) const {
    return static_cast<size_t>(layout.bytes) * ceil_div(packed_columns(columns), kRecordColumns);
  }
};

// Keeps the codes where a kernel reads them, and otherwise gives the default Packing, which rounds to bf16
// and suits every matrix. With `float32` it is Dtype::kSplit, whatever the encoding.
Packing choose_packing(const Matrix& matrix, bool float32);

// As in the kernels' names.
std::string_view format_name(Format format);

// Holds scratch space only.
class RowPacker {
 public:
  // Adds `row` of the matrix to a band of records that began as zeros, as its row `place`. Returns the row's
  // scale.
  float pack(const Matrix& matrix, int row, const Packing& packing, int place, std::span<std::byte> band);

 private:
  void round_to_bf16(const Matrix& matrix, bool split);
  void write_scales(const Matrix& matrix, const RecordLayout& layout, int place, std::span<std::byte> band);

  EncodedRow row_;
  std::vector<float> floats_;
};

}  // namespace sluice::cuda
