#include "graph/matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "graph/numbers.h"

namespace sluice {
namespace {

using Codes = Encoding::Codes;
using Factors = Encoding::Factors;

size_t runs(int columns, int length) { return length == 0 ? 0 : (size_t{0} + columns + length - 1) / length; }

bool is_valid(const Encoding& encoding, int columns) {
  const bool is_float = encoding.code_bytes() > 1;
  if (is_float) return encoding == Encoding{.codes = encoding.codes};
  const bool row_scale = encoding.span >= columns;
  if (encoding.span <= 0 || (!row_scale && encoding.span % 16 != 0)) return false;
  if (encoding.codes == Codes::kUint8 && encoding.zero != 128) return false;
  if (encoding.codes == Codes::kE4M3 && encoding.offsets) return false;
  if (encoding.factors == Factors::kNone) return encoding.group == 0;
  if (encoding.codes == Codes::kE4M3 || (encoding.offsets && encoding.factors != Factors::kInt8))
    return false;
  return (encoding.group == 16 || encoding.group == 32) && (row_scale || encoding.span % encoding.group == 0);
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

float factor_value(Factors factors, uint8_t bits) {
  if (factors == Factors::kInt8) return static_cast<int8_t>(bits);
  return factors == Factors::kE4M3 ? e4m3_to_float(bits) : e8m0_to_float(bits);
}

}  // namespace

size_t Encoding::code_bytes() const {
  if (codes == Codes::kF32) return 4;
  return codes == Codes::kF16 || codes == Codes::kBF16 ? 2 : 1;
}

void EncodedRow::resize(const Encoding& encoding, int columns) {
  codes.resize(encoding.code_bytes() * columns);
  scales.resize(runs(columns, encoding.span));
  factors.resize(runs(columns, encoding.group));
  offsets.resize(encoding.offsets ? scales.size() : 0);
  offset_factors.resize(encoding.offsets ? factors.size() : 0);
}

Matrix::Matrix(int rows, int columns, const Encoding& encoding)
    : rows_(rows), columns_(columns), encoding_(encoding) {
  if (rows <= 0 || columns <= 0) {
    throw std::runtime_error("a weight matrix cannot have the shape " + shape_text({rows, columns}));
  }
  if (!is_valid(encoding, columns)) {
    throw std::runtime_error(
        "weights with a scale for every " + std::to_string(encoding.span) +
        " columns are not supported in this format; use a checkpoint whose group size is "
        "a multiple of 16");
  }
}

void decode_row(const Encoding& encoding, const EncodedRow& row, std::span<float> out) {
  decode_codes(encoding, row, out);
  if (encoding.is_plain()) return;
  const size_t run = encoding.group != 0 ? encoding.group : encoding.span;
  for (size_t start = 0; start < out.size(); start += run) {
    float scale = row.scales[start / encoding.span];
    float offset = encoding.offsets ? row.offsets[start / encoding.span] : 0;
    if (encoding.group != 0) {
      scale *= factor_value(encoding.factors, row.factors[start / run]);
      if (encoding.offsets) offset *= factor_value(encoding.factors, row.offset_factors[start / run]);
    }
    for (float& weight : out.subspan(start, std::min(run, out.size() - start)))
      weight = weight * scale + offset;
  }
}

}  // namespace sluice
