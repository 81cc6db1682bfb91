#include "backends/ggml/formats.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <optional>

#include "graph/numbers.h"

namespace sluice::ggml {
namespace {

using Codes = Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

// One block's part of an EncodedRow.
struct Block {
  const uint8_t* codes;
  const uint8_t* sub_block_scales;
  const uint8_t* sub_block_offsets;
  float scale;
  float offset;
  int zero;
};

void put_half(float value, uint8_t* out) {
  const uint16_t bits = float_to_f16(value);
  std::memcpy(out, &bits, sizeof(bits));
}

// `count` codes go to the low nibbles, and the next `count` to the high ones.
void put_nibbles(const uint8_t* codes, int count, uint8_t* out) {
  for (int i = 0; i < count; ++i) out[i] = (codes[i] & 15) | (codes[count + i] & 15) << 4;
}

// Fills 32 bytes with the field of `bits` bits at `shift` in each code, the first 32 codes lowest.
void put_fields(const uint8_t* codes, int bits, int shift, uint8_t* out) {
  for (int field = 0; field < 8 / bits; ++field) {
    for (int i = 0; i < 32; ++i)
      out[i] |= (codes[32 * field + i] >> shift & ((1 << bits) - 1)) << (field * bits);
  }
}

void put_fifth_bits(const uint8_t* codes, uint8_t* out) {
  for (int i = 0; i < 32; ++i) out[i / 8] |= (codes[i] >> 4) << (i % 8);
}

void put_scale_and_offset(const Block& in, uint8_t* out) {
  put_half(in.scale, out);
  put_half(in.offset - static_cast<float>(in.zero) * in.scale, out + 2);
}

void put_two_bit_codes(const uint8_t* codes, uint8_t* out) {
  put_fields(codes, 2, 0, out);
  put_fields(codes + 128, 2, 0, out + 32);
}

// Each of these fills a block that starts as zeros.

void pack_q8_0(const Block& in, uint8_t* out) {
  put_half(in.scale, out);
  for (int i = 0; i < 32; ++i) out[2 + i] = in.codes[i] ^ 0x80;
}

void pack_q4_0(const Block& in, uint8_t* out) {
  put_half(in.scale, out);
  put_nibbles(in.codes, 16, out + 2);
}

void pack_q4_1(const Block& in, uint8_t* out) {
  put_scale_and_offset(in, out);
  put_nibbles(in.codes, 16, out + 4);
}

void pack_q5_0(const Block& in, uint8_t* out) {
  put_half(in.scale, out);
  put_fifth_bits(in.codes, out + 2);
  put_nibbles(in.codes, 16, out + 6);
}

void pack_q5_1(const Block& in, uint8_t* out) {
  put_scale_and_offset(in, out);
  put_fifth_bits(in.codes, out + 4);
  put_nibbles(in.codes, 16, out + 8);
}

void pack_mxfp4(const Block& in, uint8_t* out) {
  out[0] = in.sub_block_scales[0];
  put_nibbles(in.codes, 16, out + 1);
}

// ggml's sub-block scales have no sign, so a negative one gives its sign to the codes.
void pack_nvfp4(const Block& in, uint8_t* out) {
  for (int part = 0; part < 4; ++part) {
    out[part] = in.sub_block_scales[part] & 0x7F;
    uint8_t* nibbles = out + 4 + 8 * part;
    put_nibbles(in.codes + 16 * part, 8, nibbles);
    if (in.sub_block_scales[part] >= 0x80) std::for_each_n(nibbles, 8, [](uint8_t& pair) { pair ^= 0x88; });
  }
}

void pack_q2_k(const Block& in, uint8_t* out) {
  for (int i = 0; i < 16; ++i) out[i] = in.sub_block_scales[i] | in.sub_block_offsets[i] << 4;
  put_two_bit_codes(in.codes, out + 16);
  put_half(in.scale, out + 80);
  put_half(-in.offset, out + 82);
}

void pack_q3_k(const Block& in, uint8_t* out) {
  put_fields(in.codes, 1, 2, out);
  put_two_bit_codes(in.codes, out + 32);
  for (int i = 0; i < 16; ++i) {
    const int scale = static_cast<int8_t>(in.sub_block_scales[i]) + 32;
    out[96 + i % 8] |= (scale & 15) << (i / 8 * 4);
    out[104 + i % 4] |= (scale >> 4) << (i / 4 * 2);
  }
  put_half(in.scale, out + 108);
}

void put_k_block(const Block& in, uint8_t* out, uint8_t* nibbles) {
  put_half(in.scale, out);
  put_half(-in.offset, out + 2);
  for (int i = 0; i < 4; ++i) {
    out[4 + i] = in.sub_block_scales[i] | (in.sub_block_scales[4 + i] >> 4) << 6;
    out[8 + i] = in.sub_block_offsets[i] | (in.sub_block_offsets[4 + i] >> 4) << 6;
    out[12 + i] = (in.sub_block_scales[4 + i] & 15) | (in.sub_block_offsets[4 + i] & 15) << 4;
    put_nibbles(in.codes + 64 * i, 32, nibbles + 32 * i);
  }
}

void pack_q4_k(const Block& in, uint8_t* out) { put_k_block(in, out, out + 16); }

void pack_q5_k(const Block& in, uint8_t* out) {
  put_k_block(in, out, out + 48);
  put_fields(in.codes, 1, 4, out + 16);
}

void pack_q6_k(const Block& in, uint8_t* out) {
  for (int half = 0; half < 2; ++half) {
    put_nibbles(in.codes + 128 * half, 64, out + 64 * half);
    put_fields(in.codes + 128 * half, 2, 4, out + 128 + 32 * half);
  }
  std::memcpy(out + 192, in.sub_block_scales, 16);
  put_half(in.scale, out + 208);
}

void pack_iq4_xs(const Block& in, uint8_t* out) {
  put_half(in.scale, out);
  for (int i = 0; i < 8; ++i) {
    const int scale = static_cast<int8_t>(in.sub_block_scales[i]) + 32;
    out[4 + i / 2] |= (scale & 15) << (i % 2 * 4);
    out[2 + i / 4] |= (scale >> 4) << (i % 4 * 2);
    put_nibbles(in.codes + 32 * i, 16, out + 8 + 16 * i);
  }
}

const std::map<ggml_type, void (*)(const Block&, uint8_t*)> kPackers = {
    {GGML_TYPE_Q8_0, pack_q8_0},   {GGML_TYPE_Q4_0, pack_q4_0},    {GGML_TYPE_Q4_1, pack_q4_1},
    {GGML_TYPE_Q5_0, pack_q5_0},   {GGML_TYPE_Q5_1, pack_q5_1},    {GGML_TYPE_IQ4_NL, pack_q4_0},
    {GGML_TYPE_MXFP4, pack_mxfp4}, {GGML_TYPE_NVFP4, pack_nvfp4},  {GGML_TYPE_Q2_K, pack_q2_k},
    {GGML_TYPE_Q3_K, pack_q3_k},   {GGML_TYPE_Q4_K, pack_q4_k},    {GGML_TYPE_Q5_K, pack_q5_k},
    {GGML_TYPE_Q6_K, pack_q6_k},   {GGML_TYPE_IQ4_XS, pack_iq4_xs}};

// Only GGUF files have these encodings, so their codes and sub-block scales are within each type's narrower
// range.
constexpr std::array<std::pair<Encoding, ggml_type>, 6> kSuperBlockTypes = {{
    {{Codes::kUint4, 0, 256, true, SubBlockScales::kInt8, 16, true}, GGML_TYPE_Q2_K},
    {{Codes::kUint4, 4, 256, true, SubBlockScales::kInt8, 16, false}, GGML_TYPE_Q3_K},
    {{Codes::kUint4, 0, 256, true, SubBlockScales::kInt8, 32, true}, GGML_TYPE_Q4_K},
    {{Codes::kUint5, 0, 256, true, SubBlockScales::kInt8, 32, true}, GGML_TYPE_Q5_K},
    {{Codes::kUint6, 32, 256, true, SubBlockScales::kInt8, 16, false}, GGML_TYPE_Q6_K},
    {{Codes::kIq4, 0, 256, true, SubBlockScales::kInt8, 32, false}, GGML_TYPE_IQ4_XS},
}};

std::optional<ggml_type> small_block_type(const Encoding& encoding) {
  const auto is_centred = [&](int zero) { return !encoding.offsets && encoding.zero == zero; };
  if (encoding.codes == Codes::kUint4) return is_centred(8) ? GGML_TYPE_Q4_0 : GGML_TYPE_Q4_1;
  if (encoding.codes == Codes::kUint5) return is_centred(16) ? GGML_TYPE_Q5_0 : GGML_TYPE_Q5_1;
  if (encoding.codes == Codes::kUint8 && !encoding.offsets) return GGML_TYPE_Q8_0;
  if (encoding.codes == Codes::kIq4 && !encoding.offsets) return GGML_TYPE_IQ4_NL;
  return std::nullopt;
}

std::optional<ggml_type> own_type(const Encoding& encoding, int columns) {
  if (encoding.codes == Codes::kF32) return GGML_TYPE_F32;
  if (encoding.codes == Codes::kF16) return GGML_TYPE_F16;
  if (encoding.codes == Codes::kBF16) return GGML_TYPE_BF16;
  const bool row_scale = encoding.group_size >= columns;
  if (encoding.codes == Codes::kFp4 && row_scale) {
    if (encoding.sub_block_scales == SubBlockScales::kE8M0 && encoding.sub_block_size == 32)
      return GGML_TYPE_MXFP4;
    if (encoding.sub_block_scales == SubBlockScales::kE4M3 && encoding.sub_block_size == 16)
      return GGML_TYPE_NVFP4;
  }
  if (encoding.sub_block_scales == SubBlockScales::kNone && (row_scale || encoding.group_size % 32 == 0))
    return small_block_type(encoding);
  Encoding general = encoding;
  general.used_bits = 0;
  for (const auto& [known, type] : kSuperBlockTypes) {
    if (known == general) return type;
  }
  return std::nullopt;
}

MatrixPtr encoded_for(const MatrixPtr& source, const Format& format) {
  if (format.keeps_codes) return source;
  return format.type == GGML_TYPE_Q8_0 ? quantized(source, 8) : widened(source);
}

}  // namespace

std::vector<Format> formats_for(const Encoding& encoding, int columns) {
  std::vector<Format> formats;
  if (const std::optional<ggml_type> type = own_type(encoding, columns))
    formats.push_back({*type, true, encoding.codes == Codes::kFp4});
  if (!encoding.is_plain()) formats.insert(formats.end(), {{GGML_TYPE_Q8_0}, {GGML_TYPE_F16}});
  formats.push_back({GGML_TYPE_F32});
  std::erase_if(formats, [&](const Format& format) { return columns % ggml_blck_size(format.type) != 0; });
  return formats;
}

RowPacker::RowPacker(const MatrixPtr& source, const Format& format)
    : source_(encoded_for(source, format)), format_(format) {
  row_.resize(source_->encoding(), source_->columns());
}

float RowPacker::pack(int row, uint8_t* out) {
  source_->read_row(row, row_);
  const Encoding& encoding = source_->encoding();
  const size_t columns = source_->columns();
  if (format_.type == GGML_TYPE_F16 && !format_.keeps_codes) {
    for (size_t i = 0; i < columns; ++i) {
      float weight = 0;
      std::memcpy(&weight, &row_.codes[i * sizeof(float)], sizeof(float));
      put_half(weight, out + 2 * i);
    }
    return 1;
  }
  if (encoding.is_plain()) {
    std::ranges::copy(row_.codes, out);
    return 1;
  }

  const auto pack_block = kPackers.at(format_.type);
  const size_t block_columns = ggml_blck_size(format_.type);
  const size_t block_bytes = ggml_type_size(format_.type);
  std::memset(out, 0, columns / block_columns * block_bytes);
  for (size_t column = 0; column < columns; column += block_columns, out += block_bytes) {
    const size_t group = column / encoding.group_size;
    const size_t sub_block = encoding.sub_block_size == 0 ? 0 : column / encoding.sub_block_size;
    pack_block({&row_.codes[column], row_.sub_block_scales.data() + sub_block,
                row_.sub_block_offsets.data() + (encoding.offsets ? sub_block : 0), row_.scales[group],
                encoding.offsets ? row_.offsets[group] : 0, encoding.zero},
               out);
  }
  return format_.row_scales ? row_.scales[0] : 1;
}

}  // namespace sluice::ggml
