// Unpacks integer weight codes. Each gives one step of a block as a byte for each weight.
#pragma once

#include "backends/cpu/kernels/vector.h"
#include "graph/numbers.h"

namespace sluice::cpu::SLUICE_ISA {

inline constexpr int kSteps = kQuantBlock / 4;

// Where a block's words are. With eight of them, it has two lines in each stream.
template <int kWordCount>
struct BlockWords {
  static constexpr int kWords = kWordCount;
  static constexpr int kStreamCount = kWords == kSteps ? kStreams : kWords;
  static constexpr size_t kBlockBytes = kWords / kStreamCount * kPanelVectors * sizeof(Words);

  const uint8_t* block;  // in the first stream
  size_t stream_bytes;

  SLUICE_INLINE size_t offset(int word, int v) const {
    return word % kStreamCount * stream_bytes + (word / kStreamCount * kPanelVectors + v) * sizeof(Words);
  }
  SLUICE_INLINE Words word(int word, int v) const { return read<Words>(block + offset(word, v)); }
  SLUICE_INLINE Words nibbles(int s, int v) const { return (word(s % 4, v) >> (s / 4 * 4)) & 0x0F0F0F0F; }
  SLUICE_INLINE void next_block() { block += kBlockBytes; }
};

// Codes are `kWide` when they use all eight bits, around a zero point of 128.
template <bool kIsWide>
struct ByteCodes : BlockWords<kSteps> {
  static constexpr bool kWide = kIsWide;
  SLUICE_INLINE Words step(int s, int v) const { return word(s, v); }
};

// Nibbles, with up to two more bits on top.
template <int kBits>
struct NarrowCodes : BlockWords<kBits> {
  static constexpr bool kWide = false;
  SLUICE_INLINE Words step(int s, int v) const {
    constexpr int kExtra = kBits - 4;
    if constexpr (kExtra == 0) return this->nibbles(s, v);
    const Words extra = this->word(4 + s * kExtra / 8, v);
    const int bit = s * kExtra % 8;
    const Words moved = bit < 4 ? extra << (4 - bit) : extra >> (bit - 4);
    return this->nibbles(s, v) | (moved & (kExtra == 1 ? 0x10101010 : 0x30303030));
  }
};

// Two bits, with up to one more on top.
template <int kBits>
struct TinyCodes : BlockWords<kBits> {
  static constexpr bool kWide = false;
  SLUICE_INLINE Words step(int s, int v) const {
    const Words low = (this->word(s / 4, v) >> (s % 4 * 2)) & 0x03030303;
    if constexpr (kBits == 2) return low;
    const Words third = this->word(2, v);
    return low | ((s < 2 ? third << (2 - s) : third >> (s - 2)) & 0x04040404);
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
struct TableCodes : BlockWords<4> {
  static constexpr bool kWide = kIsIq4;
  static constexpr CodeTable kTable =
      kIsIq4 ? unsigned_table(kIq4, 128) : unsigned_table(kDoubledFp4, kFp4Zero);
  SLUICE_INLINE Words step(int s, int v) const { return look_up(kTable.bytes, nibbles(s, v)); }
};

// Rewrites a panel's codes as bytes, so that many rows pay for the unpacking once.
template <typename Codes>
ByteCodes<Codes::kWide> expand(Codes codes, int blocks, uint8_t* out) {
  using Bytes = ByteCodes<Codes::kWide>;
  const Bytes bytes{{out, blocks * Bytes::kBlockBytes}};
  for (; blocks > 0; --blocks, codes.next_block(), out += Bytes::kBlockBytes) {
    SLUICE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      Words steps[kSteps];
      SLUICE_UNROLL for (int s = 0; s < kSteps; ++s) steps[s] = codes.step(s, v);
      SLUICE_UNROLL for (int s = 0; s < kSteps; ++s) write(out + bytes.offset(s, v), steps[s]);
    }
  }
  return bytes;
}

}  // namespace sluice::cpu::SLUICE_ISA
