// What one device holds for a model's lifetime: packed matrices, and small constants such as a norm's
// weights.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/kernel_call.h"
#include "backends/cuda/packing.h"
#include "graph/ops.h"

namespace sluice {
class ThreadPool;
}

namespace sluice::cuda {

class Stream;

// An offset into the weights' memory. One that has none reads as a null pointer.
using Constant = std::optional<size_t>;

// Rows that begin a band of a packed matrix. With `odd_rows`, the two matrices' rows alternate, for
// Epilogue::kGlu.
struct MatrixPart {
  Projection rows;
  Projection odd_rows;

  int padded_rows() const { return round_up(rows.weight->rows() * (odd_rows.weight ? 2 : 1), kRecordRows); }
};

struct PlacedMatrix {
  Packing packing;
  int rows = 0;  // of all parts, padded
  int columns = 0;
  size_t records = 0;
  size_t row_scales = 0;
  size_t bias = 0;

  size_t record_bytes() const { return packing.band_bytes(columns) * (rows / kRecordRows); }
  // `stacked` is the number of experts or groups that the rows are divided among.
  PackedMatrix at(Address weights, int stacked = 1) const;
};

// Plans the layout as things are added, and reads no matrix until `upload`.
class Weights {
 public:
  // The parts have the same columns. A lone matrix without a bias is stored once, however often it is added.
  PlacedMatrix add_matrix(std::vector<MatrixPart> parts, const Packing& packing);
  // Dequantized to f32 rows.
  Constant add_table(MatrixPtr table);
  // Padded with zeros to a multiple of 16 bytes.
  template <typename Number>
  Constant add(const std::vector<Number>& values) {
    return add_bytes(std::as_bytes(std::span(values)));
  }

  size_t bytes() const { return bytes_; }
  // How many bytes each format takes.
  const std::map<std::string, size_t>& formats() const { return formats_; }

  // Packs on all threads, waits for the copies, and lets go of the sources.
  void upload(const Stream& stream, Address base, ThreadPool& pool);

 private:
  struct PendingMatrix {
    PlacedMatrix placed;
    std::vector<MatrixPart> parts;
  };

  size_t reserve(size_t bytes);
  Constant add_bytes(std::span<const std::byte> values);

  size_t bytes_ = 0;
  std::map<std::string, size_t> formats_;
  std::vector<PendingMatrix> matrices_;
  std::vector<std::pair<size_t, MatrixPtr>> tables_;
  std::vector<std::pair<size_t, std::vector<std::byte>>> constants_;
};

// Dequantizes rows [first, first + count) to `out`.
void decode_rows(const Matrix& matrix, int first, int count, float* out);

}  // namespace sluice::cuda
