// Matmul with weights that are indices into a codebook. A panel is expanded to bytes, for the integer tiles.
#pragma once

#include "backends/cpu/kernels/int_matmul.h"

namespace sluice::cpu::SLUICE_ISA {

// Lane by lane: where there is a gather instruction, it is no faster on many CPUs.
SLUICE_INLINE Words gather(const uint32_t* table, Words indices) {
  Words values;
  SLUICE_UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[indices[lane]];
  return values;
}

template <int kWidth>
ByteCodes<false> expand_entries(const Panel& panel, uint8_t* out) {
  constexpr int kIndexLines = kQuantBlock / kWidth / 4;
  const PackedCodebook codebook = *panel.matrix.codebook;
  const int lines = kIndexLines + (codebook.has_signs ? 1 : 0);
  const int high_bytes = codebook.block_bytes - 4 * lines;
  const uint32_t high_mask = (1U << codebook.high_bits) - 1;
  const ByteCodes<false> bytes{{out, panel.matrix.blocks * ByteCodes<false>::kBlockBytes}};
  const uint8_t* block = panel.codes;
  for (int left = panel.matrix.blocks; left > 0; --left) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const auto line = [&](int index) SLUICE_LAMBDA {
        return read<Words>(block + (index * kPanelVectors + v) * sizeof(Words));
      };
      const uint8_t* high_at = block + lines * kPanelVectors * sizeof(Words) + v * kLanes * high_bytes;
      const Words high = high_bytes == 2   ? __builtin_convertvector(read<Halves>(high_at), Words)
                         : high_bytes == 1 ? __builtin_convertvector(read<SignedBytes>(high_at), Words)
                                           : Words{};
      const Words signs = codebook.has_signs ? line(kIndexLines) : Words{};
      const auto entry = [&](int i) SLUICE_LAMBDA {
        return gather(codebook.entries, ((line(i / 4) >> (i % 4 * 8)) & 0xFF) |
                                            ((high >> (i * codebook.high_bits)) & high_mask) << 8);
      };
      SLUICE_UNROLL for (int run = 0; run < kSteps / 2; ++run) {
        const Words nibbles = kWidth == 8 ? entry(run) : entry(2 * run) | entry(2 * run + 1) << 4;
        SLUICE_UNROLL for (int s = 2 * run; s < 2 * run + 2; ++s) {
          const Words levels = ((nibbles >> (s % 2 * 4)) & 0x0F0F0F0F) | ((signs >> s) & 0x01010101) << 3;
          write(out + bytes.offset(s, v), look_up(codebook.levels, levels));
        }
      }
    }
    block += codebook.block_bytes * kPanelWidth;
    out += ByteCodes<false>::kBlockBytes;
  }
  return bytes;
}

inline void matmul_codebook(const Panel& panel, uint8_t* scratch) {
  auto* floats = reinterpret_cast<PanelFloats*>(scratch);
  const DecodedScales sub_blocks = decode_scales(panel, floats);
  const auto expand = panel.matrix.codebook->width == 8 ? expand_entries<8> : expand_entries<4>;
  run_int_tiles<kIntRows>(panel, expand(panel, reinterpret_cast<uint8_t*>(floats + 4 * panel.matrix.blocks)),
                          sub_blocks);
}

}  // namespace sluice::cpu::SLUICE_ISA
