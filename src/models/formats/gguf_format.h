// What the readers of GGUF's block types share.
#pragma once

#include <map>
#include <string_view>

#include "checkpoint/gguf.h"
#include "graph/matrix.h"
#include "graph/numbers.h"

namespace sluice::models::gguf_format {

using Bytes = const uint8_t* __restrict;

// Where one block's parts go in an EncodedRow.
struct Block {
  uint8_t* __restrict codes;
  float* scale;
  uint8_t* sub_block_scales;
  float* offset;
  uint8_t* sub_block_offsets;
};

inline float half_at(Bytes bytes) { return f16_to_float(static_cast<uint16_t>(bytes[0] | bytes[1] << 8)); }

// Byte `i` of the result is bit `i` of `bits`.
inline uint64_t bits_to_bytes(unsigned bits) {
  // Copies the byte eight times and keeps another bit of each copy; the addition carries it to the top.
  return ((bits * 0x0101010101010101ULL & 0x8040201008040201ULL) + 0x7F7F7F7F7F7F7F7FULL) >> 7 &
         0x0101010101010101ULL;
}

using RowUnpacker = void (*)(const uint8_t* bytes, const checkpoint::GgufType& type, EncodedRow& out);

template <void (*kUnpack)(Bytes, const Block&)>
void unpack_row(const uint8_t* bytes, const checkpoint::GgufType& type, EncodedRow& out) {
  const size_t blocks = out.codes.size() / type.block_weights;
  // A part that the encoding lacks, or has once for the row, does not advance.
  const size_t scale_step = out.scales.size() / blocks;
  const size_t sub_block_scale_step = out.sub_block_scales.size() / blocks;
  const size_t offset_step = out.offsets.size() / blocks;
  const size_t sub_block_offset_step = out.sub_block_offsets.size() / blocks;
  const size_t code_step = type.block_weights;
  const size_t byte_step = type.block_bytes;
  Block block{out.codes.data(), out.scales.data(), out.sub_block_scales.data(), out.offsets.data(),
              out.sub_block_offsets.data()};
  for (size_t i = 0; i < blocks; ++i) {
    kUnpack(bytes + i * byte_step, block);
    block.codes += code_step;
    block.scale += scale_step;
    block.sub_block_scales += sub_block_scale_step;
    block.offset += offset_step;
    block.sub_block_offsets += sub_block_offset_step;
  }
}

struct Format {
  Encoding encoding;  // a group size of 0 stands for the whole row
  RowUnpacker unpack;
};

// IQ1 to IQ3, by the name of the type.
std::map<std::string_view, Format> codebook_formats();

}  // namespace sluice::models::gguf_format
