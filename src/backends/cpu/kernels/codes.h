// Readers of the integer packings. Each gives one step of a block as a byte for each weight.
#pragma once

#include "backends/cpu/kernels/vector.h"
#include "graph/numbers.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kSteps = kBlock / 4;

SLUICE_INLINE Words word_at(const uint8_t* block, int word, int v) {
  return read<Words>(block + (word * kPanelVectors + v) * sizeof(Words));
}

// Codes are `kWide` when they use all eight bits, around a zero point of 128.
template <bool kIsWide>
struct ByteCodes {
  static constexpr int kWords = kSteps;
  static constexpr bool kWide = kIsWide;
  static SLUICE_INLINE Words step(const uint8_t* block, int s, int v) { return word_at(block, s, v); }
};

struct NibbleCodes {
  static constexpr int kWords = 4;
  static constexpr bool kWide = false;
  static SLUICE_INLINE Words step(const uint8_t* block, int s, int v) {
    return (word_at(block, s % 4, v) >> (s / 4 * 4)) & 0x0F0F0F0F;
  }
};

// Nibbles with `kExtra` more bits on top.
template <int kExtra>
struct ExtendedCodes {
  static constexpr int kWords = 4 + kExtra;
  static constexpr bool kWide = false;
  static SLUICE_INLINE Words step(const uint8_t* block, int s, int v) {
    const Words extra = word_at(block, 4 + s * kExtra / 8, v);
    const int bit = s * kExtra % 8;
    const Words moved = bit < 4 ? extra << (4 - bit) : extra >> (bit - 4);
    return NibbleCodes::step(block, s, v) | (moved & (kExtra == 1 ? 0x10101010 : 0x30303030));
  }
};

struct CodeTable {
  uint8_t bytes[16];
};

consteval CodeTable unsigned_table(const std::array<int8_t, 16>& values, int zero) {
  CodeTable table{};
  for (int i = 0; i < 16; ++i) table.bytes[i] = static_cast<uint8_t>(values[i] + zero);
  return table;
}

template <bool kIsIq4>
struct TableCodes {
  static constexpr int kWords = 4;
  static constexpr bool kWide = kIsIq4;
  static constexpr CodeTable kTable =
      kIsIq4 ? unsigned_table(kIq4, 128) : unsigned_table(kDoubledFp4, kFp4Zero);
  static SLUICE_INLINE Words step(const uint8_t* block, int s, int v) {
    return look_up(kTable.bytes, NibbleCodes::step(block, s, v));
  }
};

template <typename Codes>
inline constexpr int kBlockBytes = Codes::kWords * kPanelVectors * sizeof(Words);

// Rewrites a panel's codes as ByteCodes, so that many rows pay for the unpacking once.
template <typename Codes>
void expand(const uint8_t* codes, int blocks, uint8_t* out) {
  for (; blocks > 0; --blocks, codes += kBlockBytes<Codes>) {
    SLUICE_UNROLL for (int s = 0; s < kSteps; ++s) {
      SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v, out += sizeof(Words)) {
        write(out, Codes::step(codes, s, v));
      }
    }
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
