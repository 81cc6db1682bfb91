#include "backends/cpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/codebook.h"
#include "backends/cpu/memory.h"
#include "graph/numbers.h"

namespace sluice::cpu {
namespace {

using Codes = Encoding::Codes;

// Offsets the streams, so that they map to different cache sets and memory banks.
constexpr size_t kStreamStagger = 17 * kCacheLine;

struct PackingFacts {
  Packing packing;
  int bits;
};

// In the order of Encoding::Codes.
constexpr std::array<PackingFacts, 10> kPackings = {{{Packing::kF32, 32},
                                                     {Packing::kF16, 16},
                                                     {Packing::kBF16, 16},
                                                     {Packing::kE4M3, 8},
                                                     {Packing::kBits4, 4},
                                                     {Packing::kBits5, 5},
                                                     {Packing::kBits6, 6},
                                                     {Packing::kBits8, 8},
                                                     {Packing::kFp4, 4},
                                                     {Packing::kIq4, 4}}};

bool is_int8_by_channel(const Matrix& matrix) {
  const Encoding& encoding = matrix.encoding();
  return encoding.codes == Codes::kUint8 &&
         encoding.group_size >= std::max(matrix.columns(), 2 * kQuantBlock) && encoding.sub_block_size == 0 &&
         matrix.columns() <= kMaxChannelColumns;
}

PackingFacts facts_of(const Matrix& matrix) {
  if (matrix.encoding().codebook != nullptr) return {Packing::kCodebook, 0};
  if (const int bits = matrix.encoding().used_bits; bits != 0)
    return {bits == 2 ? Packing::kBits2 : Packing::kBits3, bits};
  if (is_int8_by_channel(matrix)) return {Packing::kChannelBits8, 8};
  return kPackings.at(static_cast<size_t>(matrix.encoding().codes));
}

// Writes every `step`th unit as one output's part of a section that is [index][output].
template <size_t kUnit>
void interleave(const void* source, size_t count, size_t step, uint8_t* section, int output, int width) {
  const auto* units = static_cast<const uint8_t*>(source);
  uint8_t* out = section + output * kUnit;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) std::memcpy(out + i * width * kUnit, units + i * step * kUnit, kUnit);
}

// Packs blocks of one code per byte down to `kBits` words each, in place.
template <int kBits>
void pack_bits(uint8_t* codes, int blocks) {
  constexpr int kExtra = kBits - 4;
  for (int block = 0; block < blocks; ++block) {
    uint32_t steps[8];
    uint32_t words[kBits] = {};
    std::memcpy(steps, codes + block * sizeof steps, sizeof steps);
#pragma GCC unroll 8
    for (int s = 0; s < 8; ++s) {
      if constexpr (kBits < 4) {
        words[s / 4] |= (steps[s] & 0x03030303) << (s % 4 * 2);
        if constexpr (kBits == 3) words[2] |= ((steps[s] >> 2) & 0x01010101) << s;
      } else {
        words[s % 4] |= (steps[s] & 0x0F0F0F0F) << (s / 4 * 4);
      }
      if constexpr (kExtra > 0) {
        words[4 + s * kExtra / 8] |= ((steps[s] >> 4) & (kExtra == 1 ? 0x01010101 : 0x03030303))
                                     << (s * kExtra % 8);
      }
    }
    std::memcpy(codes + block * sizeof words, words, sizeof words);
  }
}

constexpr std::array kBitPackers = {pack_bits<2>, pack_bits<3>, pack_bits<4>, pack_bits<5>, pack_bits<6>};

class RowPacker {
 public:
  RowPacker(const Matrix& matrix, const PackedMatrix& packed, const Kernels& kernels)
      : matrix_(matrix),
        packed_(packed),
        lanes_(kernels.lanes),
        width_(kernels.panel_width),
        codebook_(packed.codebook != nullptr ? &CodebookPacker::of(*matrix.encoding().codebook) : nullptr) {}

  void pack(int row) {
    panel_ = row / width_;
    output_ = row % width_;
    row_.resize(matrix_.encoding(), matrix_.columns());
    matrix_.read_row(row, row_);
    pack_scales(row_.scales, 0);
    pack_scales(row_.offsets, packed_.offsets_at);
    put<1>(row_.sub_block_scales.data(), row_.sub_block_scales.size(), packed_.sub_block_scales_at);
    put<1>(row_.sub_block_offsets.data(), row_.sub_block_offsets.size(), packed_.sub_block_offsets_at);
    pack_codes();
  }

 private:
  template <size_t kUnit>
  void put(const void* units, size_t count, size_t section) const {
    interleave<kUnit>(units, count, 1, packed_.data + panel_ * packed_.header_bytes + section, output_,
                      width_);
  }

  template <size_t kUnit>
  void write_streams(const uint8_t* units) const {
    uint8_t* panel = packed_.data + packed_.streams_at + panel_ * packed_.panel_bytes;
    const size_t lines = packed_.panel_bytes / (width_ * kUnit);
    for (int stream = 0; stream < packed_.streams; ++stream, panel += packed_.stream_bytes) {
      interleave<kUnit>(units + stream * kUnit, lines, packed_.streams, panel, output_, width_);
    }
  }

  void pack_scales(const std::vector<float>& scales, size_t section) {
    if (!packed_.f16_scales) return put<4>(scales.data(), scales.size(), section);
    halves_.resize(scales.size());
    std::ranges::transform(scales, halves_.begin(),
                           [unit = codebook_ != nullptr ? packed_.codebook->unit : 1](float scale) {
                             return float_to_f16(scale / unit);
                           });
    put<2>(halves_.data(), halves_.size(), section);
  }

  void pack_codes() {
    row_.codes.resize(matrix_.encoding().code_bytes() * packed_.blocks * kQuantBlock);
    uint8_t* codes = row_.codes.data();
    const int bits = facts_of(matrix_).bits;
    switch (packed_.packing) {
      case Packing::kCodebook:
        return codebook_->pack_row(codes, matrix_.columns(),
                                   packed_.data + packed_.streams_at + panel_ * packed_.panel_bytes, output_,
                                   width_);
      case Packing::kE4M3:
        return write_streams<1>(codes);
      case Packing::kBF16:
        output_ = output_ / (2 * lanes_) * 2 * lanes_ + output_ % lanes_ * 2 + output_ / lanes_ % 2;
        [[fallthrough]];
      case Packing::kF16:
        return write_streams<2>(codes);
      default:
        if (bits < 8) kBitPackers.at(bits - 2)(codes, packed_.blocks);
        return write_streams<4>(codes);
    }
  }

  const Matrix& matrix_;
  const PackedMatrix& packed_;
  int lanes_;
  int width_;
  const CodebookPacker* codebook_;
  size_t panel_ = 0;
  int output_ = 0;
  EncodedRow row_;
  std::vector<uint16_t> halves_;
};

}  // namespace

size_t InputFormat::row_bytes(int columns) const {
  if (kind == Kind::kBlocks) return divide_up(columns, kQuantBlock) * sizeof(InputBlock);
  if (kind == Kind::kToken)
    return sizeof(TokenHeader) + divide_up(columns, kQuantBlock) * kTokenBytesPerBlock;
  return round_up(columns, kQuantBlock) * (kind == Kind::kBF16 ? sizeof(uint16_t) : sizeof(float));
}

void InputFormat::convert(const Kernels& kernels, const float* row, int columns, uint8_t* out) const {
  if (kind == Kind::kBlocks)
    return kernels.quantize_int8(row, columns, zero, reinterpret_cast<InputBlock*>(out));
  if (kind == Kind::kToken) return kernels.quantize_token(row, columns, out);
  const size_t bytes = columns * (kind == Kind::kBF16 ? sizeof(uint16_t) : sizeof(float));
  if (kind == Kind::kBF16) {
    kernels.to_bf16(row, columns, reinterpret_cast<uint16_t*>(out));
  } else {
    std::memcpy(out, row, bytes);
  }
  if (kind != Kind::kF32) std::memset(out + bytes, 0, row_bytes(columns) - bytes);
}

size_t packed_bytes(const PackedMatrix& packed) {
  return packed.streams_at + packed.streams * packed.stream_bytes;
}

PackedMatrix plan_packing(const Matrix& matrix, const Kernels& kernels, bool bf16_inputs) {
  const Encoding& encoding = matrix.encoding();
  const bool pairs = encoding.codes == Codes::kBF16 && bf16_inputs && kernels.to_bf16 != nullptr;
  const int blocks = divide_up(matrix.columns(), kQuantBlock);
  const int padded_columns = blocks * kQuantBlock;
  const int group_size = encoding.group_size >= matrix.columns() ? padded_columns : encoding.group_size;
  PackedMatrix packed{
      .packing = pairs ? Packing::kBF16Pairs : facts_of(matrix).packing,
      .rows = matrix.rows(),
      .columns = matrix.columns(),
      .blocks = blocks,
      .panels = divide_up(matrix.rows(), kernels.panel_width),
      .group_size = group_size,
      .sub_block_size = encoding.sub_block_size == 16 || group_size % kQuantBlock != 0 ? 16 : kQuantBlock,
      .sub_block_scales = encoding.sub_block_scales,
      .f16_scales = encoding.f16_scales || encoding.codebook != nullptr,
      .offsets = encoding.offsets,
      .codebook = encoding.codebook != nullptr ? &CodebookPacker::of(*encoding.codebook).packed() : nullptr};

  const auto section = [&](size_t bytes_for_output) {
    return round_up(bytes_for_output * kernels.panel_width, kCacheLine);
  };
  const size_t scales =
      group_size == 0 ? 0 : section(divide_up(padded_columns, group_size) * (packed.f16_scales ? 2 : 4));
  const size_t sub_block_scales =
      encoding.sub_block_size == 0 ? 0 : section(padded_columns / packed.sub_block_size);
  packed.offsets_at = scales;
  packed.sub_block_scales_at = packed.offsets_at + (packed.offsets ? scales : 0);
  packed.sub_block_offsets_at = packed.sub_block_scales_at + sub_block_scales;
  packed.header_bytes = packed.sub_block_offsets_at + (packed.offsets ? sub_block_scales : 0);

  const int bits = facts_of(matrix).bits;
  const size_t block_bytes =
      packed.codebook != nullptr ? packed.codebook->block_bytes : kQuantBlock / 8 * bits;
  packed.streams = packed.codebook != nullptr ? 1 : bits < 8 ? bits : kStreams;
  packed.panel_bytes = blocks * block_bytes * kernels.panel_width / packed.streams;
  packed.streams_at = packed.panels * packed.header_bytes;
  packed.stream_bytes = round_up(packed.panels * packed.panel_bytes, kCacheLine) + kStreamStagger;
  return packed;
}

InputFormat input_format(const Matrix& matrix, const PackedMatrix& packed) {
  switch (packed.packing) {
    case Packing::kF32:
    case Packing::kF16:
    case Packing::kE4M3:
    case Packing::kBF16:
      return {packed.columns % kStreams == 0 ? InputFormat::Kind::kF32 : InputFormat::Kind::kPaddedF32};
    case Packing::kBF16Pairs:
      return {InputFormat::Kind::kBF16};
    case Packing::kChannelBits8:
      return {InputFormat::Kind::kToken};
    case Packing::kFp4:
      return {InputFormat::Kind::kBlocks, kFp4Zero};
    case Packing::kCodebook:
      return {InputFormat::Kind::kBlocks, kCodebookZero};
    case Packing::kIq4:
      return {InputFormat::Kind::kBlocks, 128};
    default:
      return {InputFormat::Kind::kBlocks, matrix.encoding().zero};
  }
}

void pack_panels(const Matrix& matrix, const PackedMatrix& packed, const Kernels& kernels, int first,
                 int end) {
  const int first_row = first * kernels.panel_width;
  const int end_row = std::min(end * kernels.panel_width, matrix.rows());
  RowPacker packer(matrix, packed, kernels);
  for (int row = first_row; row < end_row; ++row) packer.pack(row);
  matrix.release_rows(first_row, end_row - first_row);
}

}  // namespace sluice::cpu
