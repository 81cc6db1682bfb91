#include "models/formats/gguf_blocks.h"

#include <climits>
#include <cstring>
#include <map>
#include <stdexcept>
#include <utility>

#include "models/formats/gguf_format.h"

namespace sluice::models {
namespace {

using namespace gguf_format;

using checkpoint::GgufTensor;
using Codes = Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

// `count` bytes give `count` codes from their low nibbles, then `count` from their high ones.
template <int kCount>
void split_nibbles(Bytes bytes, uint8_t* __restrict codes) {
  for (int i = 0; i < kCount; ++i) codes[i] = bytes[i] & 15;
  for (int i = 0; i < kCount; ++i) codes[kCount + i] = bytes[i] >> 4;
}

// 32 bytes hold a field of `kBits` bits for each of 32 * 8 / kBits codes: the lowest fields for the first 32
// codes, and so on. Puts each field `kShift` bits up in its code.
template <int kBits, int kShift>
void merge_fields(Bytes bytes, uint8_t* __restrict codes) {
  for (int field = 0; field < 8 / kBits; ++field) {
    for (int i = 0; i < 32; ++i)
      codes[32 * field + i] |= (bytes[i] >> (field * kBits) & ((1 << kBits) - 1)) << kShift;
  }
}

// Four bytes hold the fifth bits of 32 codes, in order.
void merge_fifth_bits(Bytes bytes, uint8_t* __restrict codes) {
  for (size_t i = 0; i < 4; ++i) {
    uint64_t eight = 0;
    std::memcpy(&eight, codes + 8 * i, 8);
    eight |= bits_to_bytes(bytes[i]) << 4;
    std::memcpy(codes + 8 * i, &eight, 8);
  }
}

void unpack_two_bit_codes(Bytes bytes, uint8_t* __restrict codes) {
  std::memset(codes, 0, 256);
  merge_fields<2, 0>(bytes, codes);
  merge_fields<2, 0>(bytes + 32, codes + 128);
}

void unpack_q8_0(Bytes in, const Block& out) {
  *out.scale = half_at(in);
  for (int i = 0; i < 32; ++i) out.codes[i] = in[2 + i] ^ 0x80;
}

// IQ4_NL too.
void unpack_q4_0(Bytes in, const Block& out) {
  *out.scale = half_at(in);
  split_nibbles<16>(in + 2, out.codes);
}

void unpack_q4_1(Bytes in, const Block& out) {
  *out.scale = half_at(in);
  *out.offset = half_at(in + 2);
  split_nibbles<16>(in + 4, out.codes);
}

void unpack_q5_0(Bytes in, const Block& out) {
  *out.scale = half_at(in);
  split_nibbles<16>(in + 6, out.codes);
  merge_fifth_bits(in + 2, out.codes);
}

void unpack_q5_1(Bytes in, const Block& out) {
  *out.scale = half_at(in);
  *out.offset = half_at(in + 2);
  split_nibbles<16>(in + 8, out.codes);
  merge_fifth_bits(in + 4, out.codes);
}

void unpack_mxfp4(Bytes in, const Block& out) {
  *out.scale = 1;
  out.sub_block_scales[0] = in[0];
  split_nibbles<16>(in + 1, out.codes);
}

void unpack_q2_k(Bytes in, const Block& out) {
  for (int i = 0; i < 16; ++i) {
    out.sub_block_scales[i] = in[i] & 15;
    out.sub_block_offsets[i] = in[i] >> 4;
  }
  unpack_two_bit_codes(in + 16, out.codes);
  *out.scale = half_at(in + 80);
  *out.offset = -half_at(in + 82);
}

void unpack_q3_k(Bytes in, const Block& out) {
  unpack_two_bit_codes(in + 32, out.codes);
  merge_fields<1, 2>(in, out.codes);
  for (int i = 0; i < 16; ++i) {
    const int low = in[96 + i % 8] >> (i / 8 * 4) & 15;
    const int high = in[104 + i % 4] >> (i / 4 * 2) & 3;
    out.sub_block_scales[i] = static_cast<uint8_t>((low | high << 4) - 32);
  }
  *out.scale = half_at(in + 108);
}

// What Q4_K and Q5_K share: two halves, twelve bytes of six-bit sub-block scales, and the low nibbles.
void unpack_k_block(Bytes in, Bytes nibbles, const Block& out) {
  *out.scale = half_at(in);
  *out.offset = -half_at(in + 2);
  for (int i = 0; i < 4; ++i) {
    out.sub_block_scales[i] = in[4 + i] & 63;
    out.sub_block_offsets[i] = in[8 + i] & 63;
    out.sub_block_scales[4 + i] = (in[12 + i] & 15) | (in[4 + i] >> 6) << 4;
    out.sub_block_offsets[4 + i] = (in[12 + i] >> 4) | (in[8 + i] >> 6) << 4;
    split_nibbles<32>(nibbles + 32 * i, out.codes + 64 * i);
  }
}

void unpack_q4_k(Bytes in, const Block& out) { unpack_k_block(in, in + 16, out); }

void unpack_q5_k(Bytes in, const Block& out) {
  unpack_k_block(in, in + 48, out);
  merge_fields<1, 4>(in + 16, out.codes);
}

void unpack_q6_k(Bytes in, const Block& out) {
  for (int half = 0; half < 2; ++half) {
    split_nibbles<64>(in + 64 * half, out.codes + 128 * half);
    merge_fields<2, 4>(in + 128 + 32 * half, out.codes + 128 * half);
  }
  std::memcpy(out.sub_block_scales, in + 192, 16);
  *out.scale = half_at(in + 208);
}

void unpack_iq4_xs(Bytes in, const Block& out) {
  *out.scale = half_at(in);
  for (int i = 0; i < 8; ++i) {
    const int low = in[4 + i / 2] >> (i % 2 * 4) & 15;
    const int high = in[2 + i / 4] >> (i % 4 * 2) & 3;
    out.sub_block_scales[i] = static_cast<uint8_t>((low | high << 4) - 32);
    split_nibbles<16>(in + 8 + 16 * i, out.codes + 32 * i);
  }
}

constexpr Encoding small_blocks(Codes codes, int zero, bool offsets = false) {
  return {.codes = codes, .zero = zero, .group_size = 32, .f16_scales = true, .offsets = offsets};
}

constexpr Encoding super_blocks(Codes codes, int zero, int sub_block_size, bool offsets = false) {
  return {codes, zero, 256, true, SubBlockScales::kInt8, sub_block_size, offsets};
}

constexpr Encoding with_used_bits(Encoding encoding, int bits) {
  encoding.used_bits = bits;
  return encoding;
}

std::map<std::string_view, Format> all_formats() {
  std::map<std::string_view, Format> formats = {
      {"Q8_0", {small_blocks(Codes::kUint8, 128), unpack_row<unpack_q8_0>}},
      {"Q4_0", {small_blocks(Codes::kUint4, 8), unpack_row<unpack_q4_0>}},
      {"Q4_1", {small_blocks(Codes::kUint4, 0, true), unpack_row<unpack_q4_1>}},
      {"Q5_0", {small_blocks(Codes::kUint5, 16), unpack_row<unpack_q5_0>}},
      {"Q5_1", {small_blocks(Codes::kUint5, 0, true), unpack_row<unpack_q5_1>}},
      {"IQ4_NL", {small_blocks(Codes::kIq4, 0), unpack_row<unpack_q4_0>}},
      {"Q2_K", {with_used_bits(super_blocks(Codes::kUint4, 0, 16, true), 2), unpack_row<unpack_q2_k>}},
      {"Q3_K", {with_used_bits(super_blocks(Codes::kUint4, 4, 16), 3), unpack_row<unpack_q3_k>}},
      {"Q4_K", {super_blocks(Codes::kUint4, 0, 32, true), unpack_row<unpack_q4_k>}},
      {"Q5_K", {super_blocks(Codes::kUint5, 0, 32, true), unpack_row<unpack_q5_k>}},
      {"Q6_K", {super_blocks(Codes::kUint6, 32, 16), unpack_row<unpack_q6_k>}},
      {"IQ4_XS", {super_blocks(Codes::kIq4, 0, 32), unpack_row<unpack_iq4_xs>}},
      {"MXFP4",
       {{.codes = Codes::kFp4, .sub_block_scales = SubBlockScales::kE8M0, .sub_block_size = 32},
        unpack_row<unpack_mxfp4>}},
  };
  formats.merge(codebook_formats());
  return formats;
}

class BlockMatrix final : public Matrix {
 public:
  BlockMatrix(int rows, int columns, const Format& format, GgufTensor tensor)
      : Matrix(rows, columns, format.encoding),
        unpack_(format.unpack),
        tensor_(std::move(tensor)),
        row_bytes_(size_t{1} * columns / tensor_.type.block_weights * tensor_.type.block_bytes) {}

  void read_row(int row, EncodedRow& out) const override {
    unpack_(reinterpret_cast<const uint8_t*>(tensor_.data) + row * row_bytes_, tensor_.type, out);
  }

  void release_rows(int first, int count) const override {
    if (tensor_.storage) tensor_.storage->release(tensor_.data + first * row_bytes_, count * row_bytes_);
  }

  void check_unchanged() const override {
    if (tensor_.storage) tensor_.storage->check_unchanged();
  }

 private:
  RowUnpacker unpack_;
  GgufTensor tensor_;
  size_t row_bytes_;
};

[[noreturn]] void refuse_type(const GgufTensor& tensor) {
  throw std::runtime_error("tensor " + tensor.name + " has the type " + std::string(tensor.type.name) +
                           ", which is not supported; use another quantization, such as Q4_K_M or Q8_0");
}

Tensor tensor_of(const GgufTensor& tensor, std::initializer_list<DType> dtypes) {
  for (const DType dtype : dtypes) {
    if (dtype_name(dtype) == tensor.type.name)
      return {tensor.name, dtype, tensor.shape, tensor.data, tensor.storage};
  }
  refuse_type(tensor);
}

}  // namespace

Tensor plain_tensor(const GgufTensor& tensor) {
  return tensor_of(tensor, {DType::kF32, DType::kF16, DType::kBF16});
}

Tensor integer_tensor(const GgufTensor& tensor) { return tensor_of(tensor, {DType::kI32, DType::kI64}); }

MatrixPtr gguf_matrix(const GgufTensor& tensor) {
  if (tensor.type.block_weights == 1) return plain_matrix(plain_tensor(tensor));
  static const std::map<std::string_view, Format> formats = all_formats();
  const auto found = formats.find(tensor.type.name);
  if (found == formats.end()) refuse_type(tensor);
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < tensor.shape.size(); ++i) rows *= tensor.shape[i];
  const auto columns = static_cast<int>(tensor.shape.back());
  Format format = found->second;
  if (format.encoding.group_size == 0) format.encoding.group_size = columns;
  return std::make_shared<BlockMatrix>(rows > INT_MAX ? 0 : rows, columns, format, tensor);
}

}  // namespace sluice::models
