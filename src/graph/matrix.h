// A weight matrix in any stored format. Loaders say how a format maps onto one general encoding, without
// loss; backends pack that encoding and never learn the format's name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "graph/tensor.h"

namespace sluice {

// The runs of consecutive values that GGUF's IQ1, IQ2 and IQ3 types choose from.
struct Codebook {
  int width = 8;           // of an entry: 4 or 8 columns
  bool has_signs = false;  // each value may also be negated
  float unit = 1;          // every scale is exactly an f16 times this
  // [entry][width], each below 64 in magnitude. At most 8 differ. There are at most 4,096 entries of width 8,
  // or 1,024 of width 4.
  std::vector<int8_t> values;
};

// The weight at column `i` of a row is, with g = i / group_size and s = i / sub_block_size:
//
//   value(code[i]) * scales[g] * sub_block_scales[s] + offsets[g] * sub_block_offsets[s]
//
// A part that the encoding lacks drops out. GPTQ and AWQ have groups only. In GGUF's K-quants a group is the
// super-block. In MXFP4 and NVFP4 it is the whole row, and a sub-block is the format's block.
struct Encoding {
  enum class Codes {
    kF32,
    kF16,
    kBF16,
    kE4M3,
    kUint4,  // value = code - zero, like the next three
    kUint5,
    kUint6,
    kUint8,
    kFp4,  // value = E2M1
    kIq4,  // value = kIq4[code]
  };
  enum class SubBlockScales { kNone, kInt8, kE4M3, kE8M0 };

  Codes codes = Codes::kF32;
  int zero = 0;  // from 0 to 2^bits - 1; always 128 with kUint8
  // Columns that share a scale: a multiple of 16, or at least the row's length. 0 with kF32, kF16 and kBF16,
  // which have nothing but codes.
  int group_size = 0;
  bool f16_scales = false;  // every scale and offset is exactly an f16, and may be kept as one
  SubBlockScales sub_block_scales = SubBlockScales::kNone;
  // Columns that share a one-byte scale: 16 or 32, dividing `group_size` unless that is the row.
  int sub_block_size = 0;
  // With kInt8 sub-block scales there are then sub-block offsets too. kE4M3 codes have neither kind.
  bool offsets = false;

  // The last two say only which codes occur. A backend may use that to store fewer bits, or ignore it.
  int used_bits = 0;  // with kUint4: 2 or 3 if the codes need no more, otherwise 0
  const Codebook* codebook =
      nullptr;  // with kUint8 and no offsets: each aligned run of values is an entry. It lasts forever.

  bool operator==(const Encoding&) const = default;

  bool is_plain() const { return group_size == 0; }
  size_t code_bytes() const;  // in an EncodedRow
};

// One row, unpacked. Codes narrower than a byte take a byte each.
struct EncodedRow {
  // Sizes the parts that the encoding has. It allocates only when a part outgrows its capacity.
  void resize(const Encoding& encoding, int columns);

  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<uint8_t> sub_block_scales;
  std::vector<float> offsets;
  std::vector<uint8_t> sub_block_offsets;
};

// [rows, columns], which for a projection is [outputs, inputs]. Any thread may read it.
class Matrix {
 public:
  Matrix(int rows, int columns, const Encoding& encoding);
  virtual ~Matrix() = default;

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  const Encoding& encoding() const { return encoding_; }

  // Fills `out`, which the caller has sized. Start-up time is mostly spent here.
  virtual void read_row(int row, EncodedRow& out) const = 0;
  // Says that these rows have been copied, so their pages need not stay resident. They remain readable.
  virtual void release_rows(int first, int count) const = 0;
  // Throws std::runtime_error if the checkpoint's file has been overwritten or truncated. Whoever reads a row
  // while serving calls it afterwards; release_rows checks too.
  virtual void check_unchanged() const {}

 private:
  int rows_;
  int columns_;
  Encoding encoding_;
};

using MatrixPtr = std::shared_ptr<const Matrix>;

// What a LoRA adapter adds to one projection: up(down(x)), where `down` is lora_A and `up` is lora_B. Both
// are null where it adds nothing.
struct LowRank {
  static constexpr int kMaxRank = 512;
  MatrixPtr down;
  MatrixPtr up;
};

// Dequantizes a row.
void decode_row(const Encoding& encoding, const EncodedRow& row, std::span<float> out);

// The rest throw std::runtime_error for a tensor that is not F32, F16 or BF16.

std::vector<float> read_floats(const Tensor& tensor);

// The tensor's last dimension is the columns; all the others together are the rows.
MatrixPtr plain_matrix(const Tensor& tensor);

// Holds weights that were computed, given row by row.
MatrixPtr float_matrix(int rows, int columns, std::vector<float> weights);

// Slice `index` of a tensor stored as [..., columns, rows].
MatrixPtr transposed_matrix(const Tensor& tensor, int index = 0);

// Row `i` of the result is row `rows[i]` of the source.
MatrixPtr select_rows(MatrixPtr source, std::vector<int> rows);
MatrixPtr slice_rows(MatrixPtr source, int first, int count, int step = 1);

// The source's weights, dequantized to F32.
MatrixPtr widened(MatrixPtr source);

// The source's weights rounded to 8 or 4 bits, in blocks of 32.
MatrixPtr quantized(MatrixPtr source, int bits);

}  // namespace sluice
