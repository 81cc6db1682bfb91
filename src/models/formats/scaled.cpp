// Rows of FP8 or integer codes, with a scale for the tensor, each row, each group or each block.
#include <algorithm>
#include <optional>
#include <utility>

#include "models/formats/packing.h"

namespace sluice::models {
namespace {

struct ScaledParts {
  Tensor codes;
  int bits = 8;
  Scales scales;
  std::optional<Tensor> zero_points;  // signed bytes, or codes packed into words down the rows
  std::vector<int> order;
};

Encoding encoding_of(const ScaledParts& parts) {
  if (parts.codes.dtype != DType::kF8E4M3) {
    return integer_encoding(parts.bits, parts.scales, parts.zero_points.has_value());
  }
  return {.codes = Encoding::Codes::kE4M3,
          .group_size = parts.scales.group_size(),
          .f16_scales = parts.scales.are_f16()};
}

class ScaledMatrix final : public Matrix {
 public:
  ScaledMatrix(int rows, int columns, ScaledParts parts)
      : Matrix(rows, columns, encoding_of(parts)),
        parts_(std::move(parts)),
        row_bytes_(parts_.codes.bytes() / rows) {}

  void read_row(int row, EncodedRow& out) const override {
    const uint8_t* stored = bytes_at(parts_.codes, row * row_bytes_);
    if (parts_.bits == 4) {
      unpack_nibbles(stored, columns(), out.codes.data());
    } else if (parts_.codes.dtype == DType::kI8) {
      std::transform(stored, stored + columns(), out.codes.data(), [](uint8_t code) { return code ^ 0x80; });
    } else {
      std::memcpy(out.codes.data(), stored, columns());
    }
    reorder_codes(parts_.order, out.codes);
    parts_.scales.read_row(row, out.scales.data());
    for (size_t i = 0; i < out.offsets.size(); ++i) out.offsets[i] = -zero_point(row, i) * out.scales[i];
  }

  void release_rows(int first, int count) const override { release_part(parts_.codes, rows(), first, count); }

  void check_unchanged() const override {
    if (parts_.codes.storage) parts_.codes.storage->check_unchanged();
  }

 private:
  // Counted from the middle code.
  int zero_point(int row, size_t group) const {
    const Tensor& zeros = *parts_.zero_points;
    const size_t block = parts_.scales.block_of(row);
    const size_t groups = parts_.scales.per_row();
    if (zeros.dtype == DType::kI8) return element<int8_t>(zeros, block * groups + group);
    const int per_word = 32 / parts_.bits;
    const uint32_t word = element<uint32_t>(zeros, block / per_word * groups + group);
    return static_cast<int>(word >> (block % per_word * parts_.bits) & ((1U << parts_.bits) - 1)) -
           encoding().zero;
  }

  ScaledParts parts_;
  size_t row_bytes_;
};

std::optional<Tensor> read_zero_points(const Module& module, const Scales& scales, int bits) {
  const Tensor* zeros = module.find(".weight_zero_point");
  if (zeros == nullptr) return std::nullopt;
  if (zeros->dtype == DType::kI32) {
    return module.part(".weight_zero_point", {ceil_div(scales.row_blocks(), 32 / bits), scales.per_row()});
  }
  return module.part(".weight_zero_point", {scales.row_blocks(), scales.per_row()}, DType::kI8);
}

}  // namespace

StoredMatrix scaled_matrix(const Module& module, int rows, int columns, const Quantization& quantization) {
  const Tensor* packed = module.find(".weight_packed");
  const int bits = packed && !same_shape(packed->shape, {rows, ceil_div(columns, 4)}) ? 4 : 8;
  const Tensor& codes = packed
                            ? module.part(".weight_packed", {rows, ceil_div(columns, 32 / bits)}, DType::kI32)
                            : module.part(".weight", {rows, columns});
  const bool is_float = codes.dtype == DType::kF8E4M3;
  if (!packed && !is_float) module.part(".weight", {rows, columns}, DType::kI8);
  const Scales scales(module.part(scale_suffix(module)), Scales::Order::kByRow, rows, columns, quantization);
  std::vector<int> order = group_order(module, ".weight_g_idx", columns, scales.group_size(), quantization);
  ScaledParts parts{codes, bits, scales, is_float ? std::nullopt : read_zero_points(module, scales, bits),
                    order};
  return {std::make_shared<ScaledMatrix>(rows, columns, std::move(parts)), std::move(order)};
}

}  // namespace sluice::models
