// What the quantized formats have in common.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "models/formats/formats.h"

namespace sluice::models {

inline int ceil_div(int64_t count, int64_t unit) { return static_cast<int>((count + unit - 1) / unit); }

// Element `index`, which need not be aligned.
template <typename Number>
Number element(const Tensor& tensor, size_t index) {
  Number value;
  std::memcpy(&value, tensor.data + index * sizeof value, sizeof value);
  return value;
}

inline const uint8_t* bytes_at(const Tensor& tensor, size_t offset) {
  return reinterpret_cast<const uint8_t*>(tensor.data) + offset;
}

// Splits bytes into `count` codes, the low nibble first.
void unpack_nibbles(const uint8_t* bytes, int count, uint8_t* codes);

// Releases a range of the rows of a tensor that has `rows` in all.
void release_part(const Tensor& tensor, int rows, int first, int count);

// One scale for each block of a matrix.
class Scales {
 public:
  enum class Order { kByRow, kByColumn };  // which of the matrix's dimensions the tensor's first follows

  // Finds the block's size from the tensor's shape, and throws when no size fits.
  Scales(const Tensor& tensor, Order order, int rows, int columns, const Quantization& quantization);

  int group_size() const { return group_size_; }
  int per_row() const { return per_row_; }
  int row_blocks() const { return row_blocks_; }
  int block_of(int row) const { return row / block_rows_; }
  bool are_f16() const { return tensor_.dtype == DType::kF16; }
  void read_row(int row, float* out) const;

 private:
  Tensor tensor_;
  Order order_;
  int row_blocks_ = 1;
  int per_row_ = 1;
  int block_rows_ = 0;
  int group_size_ = 0;
};

// Codes of 4 or 8 bits that count from the middle code, or else from each group's own zero point.
Encoding integer_encoding(int bits, const Scales& scales, bool zero_points);

// For act-order (g_idx): the permutation that makes each group's columns adjacent, given each column's group;
// empty if they are in it already.
std::vector<int> group_order(const Module& module, const std::string& suffix, int columns, int group_size,
                             const Quantization& quantization);

void reorder_codes(const std::vector<int>& order, std::vector<uint8_t>& codes);

}  // namespace sluice::models
