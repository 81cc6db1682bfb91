#include "backends/cuda/packing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>

#include "graph/numbers.h"

namespace sluice::cuda {
namespace {

using Codes = Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

std::optional<Format> format_of(Codes codes) {
  switch (codes) {
    case Codes::kE4M3:
      return Format::kE4M3;
    case Codes::kUint8:
      return Format::kUint8;
    case Codes::kUint6:
      return Format::kUint6;
    case Codes::kUint5:
      return Format::kUint5;
    case Codes::kUint4:
      return Format::kUint4;
    case Codes::kFp4:
      return Format::kFp4;
    case Codes::kIq4:
      return Format::kIq4;
    default:
      return std::nullopt;
  }
}

std::optional<RecordLayout> quantized_layout(const Encoding& encoding, int columns) {
  const std::optional<Format> format = format_of(encoding.codes);
  const bool has_row_scale = encoding.group_size >= columns;
  const int shared = encoding.sub_block_size != 0 ? encoding.sub_block_size
                     : has_row_scale              ? kRecordColumns
                                                  : encoding.group_size;
  if (!format || shared % kMmaColumns != 0) return std::nullopt;
  RecordLayout layout{.format = *format,
                      .scale_shift = shared % 64 == 0   ? 2
                                     : shared % 32 == 0 ? 1
                                                        : 0,
                      .has_scales = !has_row_scale || encoding.sub_block_size != 0 || encoding.offsets,
                      .has_offsets = encoding.offsets,
                      .e8m0_scales = encoding.sub_block_scales == SubBlockScales::kE8M0,
                      .zero = encoding.zero};
  const bool has_float_bytes = layout.e8m0_scales || encoding.sub_block_scales == SubBlockScales::kE4M3;
  if (*format == Format::kFp4 && !(has_row_scale && has_float_bytes)) return std::nullopt;
  if (*format == Format::kIq4 && encoding.offsets) return std::nullopt;
  const int bytes_per_scale = !layout.has_scales        ? 0
                              : *format == Format::kFp4 ? 1
                              : layout.has_offsets      ? 4
                                                        : 2;
  layout.bytes = code_bytes(*format) + kRecordRows * (kRecordSteps >> layout.scale_shift) * bytes_per_scale;
  return layout;
}

template <typename Word>
void merge(std::byte* target, Word bits) {
  Word word;
  std::memcpy(&word, target, sizeof word);
  word |= bits;
  std::memcpy(target, &word, sizeof word);
}

// The inverse of RecordReader in kernels/formats.cuh.
template <int kBits>
void place_codes(const uint8_t* codes, int place, std::byte* record) {
  for (int step = 0; step < kRecordSteps; ++step) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int lane = place % 8 * 4 + quarter;
      for (int half = 0; half < 2; ++half) {
        const int column = step * kMmaColumns + 8 * half + 2 * quarter;
        const int pair = place / 8 + 2 * half;
        if constexpr (kBits == 16) {
          std::memcpy(record + step * 512 + lane * 16 + pair * 4, codes + 2 * column, 4);
          continue;
        }
        const uint32_t both = codes[column] | codes[column + 1] << 16;
        if constexpr (kBits == 8) {
          merge(record + step / 2 * 512 + lane * 16 + (step % 2 * 2 + half) * 4, both << pair % 2 * 8);
          continue;
        }
        merge(record + lane * 16 + step * 4, (both & 0x000F000F) << 4 * pair);
        if constexpr (kBits == 5 || kBits == 6) {
          const int bit = (4 * step + pair) * (kBits - 4);
          merge(record + 512 + bit / 16 * 128 + lane * 4, (both >> 4 & 0x00030003) << bit % 16);
        }
      }
    }
  }
}

float sub_block_value(SubBlockScales kind, uint8_t bits) {
  if (kind == SubBlockScales::kInt8) return static_cast<int8_t>(bits);
  return kind == SubBlockScales::kE4M3 ? e4m3_to_float(bits) : e8m0_to_float(bits);
}

// Rounding would carry some NaNs into the sign.
uint16_t to_bf16(float value) { return std::isnan(value) ? 0x7FC0 : float_to_bf16(value); }

}  // namespace

Packing choose_packing(const Matrix& matrix, bool float32) {
  const Encoding& encoding = matrix.encoding();
  if (float32) return {.input = Dtype::kSplit};
  if (encoding.codes == Codes::kF16) return {{Format::kF16, code_bytes(Format::kF16)}, Dtype::kF16};
  const std::optional<RecordLayout> layout = quantized_layout(encoding, matrix.columns());
  return layout ? Packing{*layout} : Packing{};
}

std::string_view format_name(Format format) {
  constexpr std::array kNames = {"bf16", "f16", "e4m3", "uint8", "uint6", "uint5", "uint4", "fp4", "iq4"};
  return kNames.at(static_cast<size_t>(format));
}

float RowPacker::pack(const Matrix& matrix, int row, const Packing& packing, int place,
                      std::span<std::byte> band) {
  const RecordLayout& layout = packing.layout;
  const Encoding& encoding = matrix.encoding();
  row_.resize(encoding, matrix.columns());
  matrix.read_row(row, row_);
  if (layout.format == Format::kBF16 && (encoding.codes != Codes::kBF16 || packing.input == Dtype::kSplit))
    round_to_bf16(matrix, packing.input == Dtype::kSplit);
  if (layout.has_scales) write_scales(matrix, layout, place, band);

  const int bits = code_bits(layout.format);
  const size_t records = band.size() / layout.bytes;
  const size_t record_codes = kRecordColumns * (bits == 16 ? 2 : 1);
  row_.codes.resize(records * record_codes);
  const auto place_record = bits == 16  ? place_codes<16>
                            : bits == 8 ? place_codes<8>
                            : bits == 6 ? place_codes<6>
                            : bits == 5 ? place_codes<5>
                                        : place_codes<4>;
  for (size_t i = 0; i < records; ++i)
    place_record(&row_.codes[i * record_codes], place, &band[i * layout.bytes]);
  return bits == 16 || (layout.has_scales && layout.format != Format::kFp4) ? 1 : row_.scales.front();
}

void RowPacker::round_to_bf16(const Matrix& matrix, bool split) {
  floats_.resize(matrix.columns());
  decode_row(matrix.encoding(), row_, floats_);
  const size_t bytes = split ? 6 : 2;
  row_.codes.resize(floats_.size() * bytes);
  for (size_t i = 0; i < floats_.size(); ++i) {
    const uint16_t high = to_bf16(floats_[i]);
    const std::array parts = {high, to_bf16(floats_[i] - bf16_to_float(high)), high};
    split ? std::memcpy(&row_.codes[i * 6], parts.data(), 6) : std::memcpy(&row_.codes[i * 2], &high, 2);
  }
}

void RowPacker::write_scales(const Matrix& matrix, const RecordLayout& layout, int place,
                             std::span<std::byte> band) {
  const Encoding& encoding = matrix.encoding();
  const int shared = kMmaColumns << layout.scale_shift;
  for (int column = 0; column < matrix.columns(); column += shared) {
    std::byte* scales =
        &band[static_cast<size_t>(column / kRecordColumns) * layout.bytes + code_bytes(layout.format)];
    const int index = column % kRecordColumns / shared * kRecordRows + place % 8 * 2 + place / 8;
    const int sub_block = encoding.sub_block_size != 0 ? column / encoding.sub_block_size : 0;
    if (layout.format == Format::kFp4) {
      // The kernel takes an E4M3 scale as positive, so a sign moves to the codes.
      const uint8_t bits = row_.sub_block_scales[sub_block];
      const bool is_negative = !layout.e8m0_scales && bits >= 0x80;
      scales[index] = static_cast<std::byte>(is_negative ? bits - 0x80 : bits);
      for (int i = column; is_negative && i < std::min(column + shared, matrix.columns()); ++i)
        row_.codes[i] ^= 8;
      continue;
    }
    const auto product = [&](const std::vector<float>& of_groups, const std::vector<uint8_t>& of_sub_blocks) {
      return to_bf16(
          of_groups[column / encoding.group_size] *
          (of_sub_blocks.empty() ? 1 : sub_block_value(encoding.sub_block_scales, of_sub_blocks[sub_block])));
    };
    merge(scales + 2 * index, product(row_.scales, row_.sub_block_scales));
    if (layout.has_offsets) {
      merge(scales + 2 * (kRecordColumns / shared * kRecordRows + index),
            product(row_.offsets, row_.sub_block_offsets));
    }
  }
}

}  // namespace sluice::cuda
