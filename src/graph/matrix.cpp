#include "graph/matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "graph/numbers.h"

namespace sluice {
namespace {

using Codes = Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

size_t group_count(int columns, int length) {
  return length == 0 ? 0 : (size_t{0} + columns + length - 1) / length;
}

bool is_valid(const Encoding& encoding, int columns) {
  const bool is_float = encoding.code_bytes() > 1;
  if (is_float) return encoding == Encoding{.codes = encoding.codes};
  const bool row_scale = encoding.group_size >= columns;
  if (encoding.group_size <= 0 || (!row_scale && encoding.group_size % 16 != 0)) return false;
  if (encoding.codes == Codes::kUint8 && encoding.zero != 128) return false;
  if (encoding.codes == Codes::kE4M3 && encoding.offsets) return false;
  if (encoding.sub_block_scales == SubBlockScales::kNone) return encoding.sub_block_size == 0;
  if (encoding.codes == Codes::kE4M3 ||
      (encoding.offsets && encoding.sub_block_scales != SubBlockScales::kInt8))
    return false;
  return (encoding.sub_block_size == 16 || encoding.sub_block_size == 32) &&
         (row_scale || encoding.group_size % encoding.sub_block_size == 0);
}

template <typename Stored, typename Convert>
void convert_codes(const EncodedRow& row, std::span<float> out, Convert convert) {
  const uint8_t* codes = row.codes.data();
  for (size_t i = 0; i < out.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, codes + i * sizeof(Stored), sizeof(Stored));
    out[i] = static_cast<float>(convert(stored));
  }
}

void decode_codes(const Encoding& encoding, const EncodedRow& row, std::span<float> out) {
  switch (encoding.codes) {
    case Codes::kF32:
      return convert_codes<float>(row, out, [](float value) { return value; });
    case Codes::kF16:
      return convert_codes<uint16_t>(row, out, [](uint16_t bits) { return f16_to_float(bits); });
    case Codes::kBF16:
      return convert_codes<uint16_t>(row, out, [](uint16_t bits) { return bf16_to_float(bits); });
    case Codes::kE4M3:
      return convert_codes<uint8_t>(row, out, [](uint8_t bits) { return e4m3_to_float(bits); });
    case Codes::kFp4:
      return convert_codes<uint8_t>(row, out, [](uint8_t code) { return 0.5F * kDoubledFp4[code & 15]; });
    case Codes::kIq4:
      return convert_codes<uint8_t>(row, out, [](uint8_t code) { return kIq4[code & 15]; });
    default:
      return convert_codes<uint8_t>(row, out, [zero = encoding.zero](uint8_t code) { return code - zero; });
  }
}

float sub_block_scale_value(SubBlockScales sub_block_scales, uint8_t bits) {
  if (sub_block_scales == SubBlockScales::kInt8) return static_cast<int8_t>(bits);
  return sub_block_scales == SubBlockScales::kE4M3 ? e4m3_to_float(bits) : e8m0_to_float(bits);
}

}  // namespace

size_t Encoding::code_bytes() const {
  if (codes == Codes::kF32) return 4;
  return codes == Codes::kF16 || codes == Codes::kBF16 ? 2 : 1;
}

void EncodedRow::resize(const Encoding& encoding, int columns) {
  codes.resize(encoding.code_bytes() * columns);
  scales.resize(group_count(columns, encoding.group_size));
  sub_block_scales.resize(group_count(columns, encoding.sub_block_size));
  offsets.resize(encoding.offsets ? scales.size() : 0);
  sub_block_offsets.resize(encoding.offsets ? sub_block_scales.size() : 0);
}

Matrix::Matrix(int rows, int columns, const Encoding& encoding)
    : rows_(rows), columns_(columns), encoding_(encoding) {
  if (rows <= 0 || columns <= 0) {
    throw std::runtime_error("a weight matrix cannot have the shape " + shape_text({rows, columns}));
  }
  if (!is_valid(encoding, columns)) {
    throw std::runtime_error(
        "weights with a scale for every " + std::to_string(encoding.group_size) +
        " columns are not supported in this format; use a checkpoint whose group size is "
        "a multiple of 16");
  }
}

void decode_row(const Encoding& encoding, const EncodedRow& row, std::span<float> out) {
  decode_codes(encoding, row, out);
  if (encoding.is_plain()) return;
  const size_t step = encoding.sub_block_size != 0 ? encoding.sub_block_size : encoding.group_size;
  for (size_t start = 0; start < out.size(); start += step) {
    float scale = row.scales[start / encoding.group_size];
    float offset = encoding.offsets ? row.offsets[start / encoding.group_size] : 0;
    if (encoding.sub_block_size != 0) {
      scale *= sub_block_scale_value(encoding.sub_block_scales, row.sub_block_scales[start / step]);
      if (encoding.offsets)
        offset *= sub_block_scale_value(encoding.sub_block_scales, row.sub_block_offsets[start / step]);
    }
    for (float& weight : out.subspan(start, std::min(step, out.size() - start)))
      weight = weight * scale + offset;
  }
}

}  // namespace sluice
