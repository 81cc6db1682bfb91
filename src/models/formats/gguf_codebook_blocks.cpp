// GGUF's IQ1, IQ2 and IQ3 types. A block is 256 weights, in 32 runs of eight that are each one or two entries
// of a codebook. A sub-block's scale is an odd number, 2s + 1.
#include <bit>
#include <cstring>

#include "models/formats/gguf_codebooks.h"
#include "models/formats/gguf_format.h"

namespace sluice::models::gguf_format {
namespace {

constexpr int kRuns = 32;

template <typename Number>
Number number_at(Bytes bytes) {
  Number value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

uint8_t odd_scale(unsigned stored) { return static_cast<uint8_t>(2 * stored + 1); }

// Field `index` of those of `kBits` bits that fill the bytes from the lowest bit up.
template <int kBits>
unsigned field_at(Bytes bytes, int index) {
  return bytes[index * kBits / 8] >> (index * kBits % 8) & ((1U << kBits) - 1);
}

// Seven sign bits stand for eight, of which an even number are set.
unsigned with_parity(unsigned signs) { return (signs & 127) | (std::popcount(signs & 127) & 1) << 7; }

uint64_t entry_of(const Codebook& codebook, size_t index) {
  return number_at<uint64_t>(reinterpret_cast<const uint8_t*>(&codebook.values[8 * index]));
}

uint64_t entries_of(const Codebook& codebook, size_t first, size_t second) {
  const auto* values = reinterpret_cast<const uint8_t*>(codebook.values.data());
  return number_at<uint32_t>(values + 4 * first) | uint64_t{number_at<uint32_t>(values + 4 * second)} << 32;
}

// Writes eight values as codes. Those with a bit in `signs` are negated, and none of them is zero.
void put_run(uint64_t values, unsigned signs, const Block& out, int run) {
  const uint64_t ones = bits_to_bytes(signs);
  const uint64_t codes = ((values ^ ones * 0xFF) + ones) ^ 0x8080808080808080;
  std::memcpy(out.codes + 8 * run, &codes, sizeof codes);
}

void unpack_iq1_s(Bytes in, const Block& out) {
  const Codebook& codebook = iq1_codebook();
  *out.scale = half_at(in) * codebook.unit;
  for (int run = 0; run < kRuns; ++run) {
    const unsigned high = number_at<uint16_t>(in + 34 + run / 4 * 2);
    out.sub_block_scales[run / 4] = odd_scale(high >> 12 & 7);
    put_run(entry_of(codebook, in[2 + run] | (high >> (run % 4 * 3) & 7) << 8 | high >> 15 << 11), 0, out,
            run);
  }
}

// Its f16 scale is in the top nibbles of the four words that hold the sub-block scales.
void unpack_iq1_m(Bytes in, const Block& out) {
  const Codebook& codebook = iq1_codebook();
  unsigned scale = 0;
  for (int i = 0; i < 16; ++i) {
    const unsigned word = number_at<uint16_t>(in + 48 + i / 4 * 2);
    out.sub_block_scales[i] = odd_scale(word >> (i % 4 * 3) & 7);
    scale |= word >> 12 << (i / 4 * 4);
  }
  *out.scale = f16_to_float(static_cast<uint16_t>(scale)) * codebook.unit;
  for (int run = 0; run < kRuns; ++run)
    put_run(entry_of(codebook, in[run] | field_at<4>(in + 32, run) << 8), 0, out, run);
}

void unpack_iq2_xxs(Bytes in, const Block& out) {
  const Codebook& codebook = iq2_xxs_codebook();
  *out.scale = half_at(in) * codebook.unit;
  for (int run = 0; run < kRuns; ++run) {
    const uint8_t* sub_block = in + 2 + run / 4 * 8;
    const auto word = number_at<uint32_t>(sub_block + 4);
    out.sub_block_scales[run / 4] = odd_scale(word >> 28);
    put_run(entry_of(codebook, sub_block[run % 4]), with_parity(word >> (run % 4 * 7)), out, run);
  }
}

void unpack_iq2_xs(Bytes in, const Block& out) {
  const Codebook& codebook = iq2_xs_codebook();
  *out.scale = half_at(in) * codebook.unit;
  for (int run = 0; run < kRuns; ++run) {
    const unsigned word = number_at<uint16_t>(in + 2 + 2 * run);
    out.sub_block_scales[run / 2] = odd_scale(field_at<4>(in + 66, run / 2));
    put_run(entry_of(codebook, word & 511), with_parity(word >> 9), out, run);
  }
}

void unpack_iq2_s(Bytes in, const Block& out) {
  const Codebook& codebook = iq2_s_codebook();
  *out.scale = half_at(in) * codebook.unit;
  for (int run = 0; run < kRuns; ++run) {
    out.sub_block_scales[run / 2] = odd_scale(field_at<4>(in + 74, run / 2));
    put_run(entry_of(codebook, in[2 + run] | field_at<2>(in + 66, run) << 8), in[34 + run], out, run);
  }
}

void unpack_iq3_xxs(Bytes in, const Block& out) {
  const Codebook& codebook = iq3_xxs_codebook();
  *out.scale = half_at(in) * codebook.unit;
  for (int run = 0; run < kRuns; ++run) {
    const auto word = number_at<uint32_t>(in + 66 + run / 4 * 4);
    out.sub_block_scales[run / 4] = odd_scale(word >> 28);
    put_run(entries_of(codebook, in[2 + 2 * run], in[3 + 2 * run]), with_parity(word >> (run % 4 * 7)), out,
            run);
  }
}

void unpack_iq3_s(Bytes in, const Block& out) {
  const Codebook& codebook = iq3_s_codebook();
  *out.scale = half_at(in) * codebook.unit;
  const auto index = [in](int entry) { return in[2 + entry] | field_at<1>(in + 66, entry) << 8; };
  for (int run = 0; run < kRuns; ++run) {
    out.sub_block_scales[run / 4] = odd_scale(field_at<4>(in + 106, run / 4));
    put_run(entries_of(codebook, index(2 * run), index(2 * run + 1)), in[74 + run], out, run);
  }
}

Encoding encoding_of(const Codebook& codebook, int sub_block_size) {
  return {.codes = Encoding::Codes::kUint8,
          .zero = 128,
          .group_size = 256,
          .sub_block_scales = Encoding::SubBlockScales::kInt8,
          .sub_block_size = sub_block_size,
          .codebook = &codebook};
}

}  // namespace

std::map<std::string_view, Format> codebook_formats() {
  return {{"IQ1_S", {encoding_of(iq1_codebook(), 32), unpack_row<unpack_iq1_s>}},
          {"IQ1_M", {encoding_of(iq1_codebook(), 16), unpack_row<unpack_iq1_m>}},
          {"IQ2_XXS", {encoding_of(iq2_xxs_codebook(), 32), unpack_row<unpack_iq2_xxs>}},
          {"IQ2_XS", {encoding_of(iq2_xs_codebook(), 16), unpack_row<unpack_iq2_xs>}},
          {"IQ2_S", {encoding_of(iq2_s_codebook(), 16), unpack_row<unpack_iq2_s>}},
          {"IQ3_XXS", {encoding_of(iq3_xxs_codebook(), 32), unpack_row<unpack_iq3_xxs>}},
          {"IQ3_S", {encoding_of(iq3_s_codebook(), 32), unpack_row<unpack_iq3_s>}}};
}

}  // namespace sluice::models::gguf_format
