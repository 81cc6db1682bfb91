// Turns whole cache entries into a KV block, in the form that the attention kernels read.
#pragma once

#include "backends/cpu/kernels/softmax.h"

namespace sluice::cpu::SLUICE_ISA {

// Every instruction set can interleave two of these in one instruction.
using Piece = uint8_t __attribute__((vector_size(16)));

// Which byte of (a, b) lands in `byte` of their interleaved elements, counted over both results.
constexpr int zipped_byte(int element_bytes, int byte) {
  const int element = byte / element_bytes;
  return element % 2 * 16 + element / 2 * element_bytes + byte % element_bytes;
}

template <int kBytes, int kFirst, int... kByte>
SLUICE_INLINE Piece zip_bytes(Piece a, Piece b) {
  return __builtin_shufflevector(a, b, zipped_byte(kBytes, kFirst + kByte)...);
}

// Interleaves the elements of the low halves, or of the high ones.
template <int kBytes, bool kHigh>
SLUICE_INLINE Piece zip(Piece a, Piece b) {
  return zip_bytes<kBytes, kHigh ? 16 : 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>(a, b);
}

// Line k of the result has element k of every entry. A square is transposed by log2(side) perfect shuffles.
template <int kBytes>
SLUICE_INLINE void transpose_entries(const uint8_t* const* entries, size_t bytes, uint8_t* out) {
  constexpr int kSide = sizeof(Piece) / kBytes;
  for (int first = 0; first < kBlockTokens; first += kSide) {
    const uint8_t* sources[kSide];
    SLUICE_UNROLL for (int i = 0; i < kSide; ++i) sources[i] = entries[first + i];
    for (size_t at = 0; at < bytes; at += sizeof(Piece)) {
      Piece square[kSide];
      SLUICE_UNROLL for (int i = 0; i < kSide; ++i) square[i] = read<Piece>(sources[i] + at);
      SLUICE_UNROLL for (int round = 1; round < kSide; round *= 2) {
        Piece next[kSide];
        SLUICE_UNROLL for (int i = 0; i < kSide / 2; ++i) {
          next[2 * i] = zip<kBytes, false>(square[i], square[i + kSide / 2]);
          next[2 * i + 1] = zip<kBytes, true>(square[i], square[i + kSide / 2]);
        }
        SLUICE_UNROLL for (int i = 0; i < kSide; ++i) square[i] = next[i];
      }
      SLUICE_UNROLL for (int i = 0; i < kSide; ++i)
          write(out + (at + i * kBytes) * kBlockTokens + first * kBytes, square[i]);
    }
  }
}

inline KvBlock gather_block(const AttentionTile& tile, int block, const uint8_t* const* entries) {
  const GatheredEntries from = tile.gathered;
  const size_t key_bytes = tile.padded_dim * from.element_bytes;
  const size_t value_bytes = tile.padded_value_dim * from.element_bytes;
  uint8_t* values = from.block + key_bytes * kBlockTokens;
  auto* scales = reinterpret_cast<float*>(values + value_bytes * kBlockTokens);
  if (tile.format == KvFormat::kF16) {
    transpose_entries<2>(entries, key_bytes, from.block);
  } else if (tile.format == KvFormat::kE4M3) {
    transpose_entries<1>(entries, key_bytes, from.block);
  } else {
    transpose_entries<4>(entries, key_bytes, from.block);  // kInt16's elements go in pairs
  }
  for (int slot = 0; slot < kBlockTokens; ++slot) {
    const uint8_t* value = entries[slot] + from.value_at;
    uint8_t* line = values + slot * value_bytes;
    if (tile.format != KvFormat::kInt16) {
      __builtin_memcpy(line, value, value_bytes);
      continue;
    }
    scales[slot] = read<float>(entries[slot] + from.scales_at);
    scales[kBlockTokens + slot] = read<float>(entries[slot] + from.scales_at + sizeof(float));
    if (slot % 2 != 0) continue;
    const uint8_t* neighbour = entries[slot + 1] + from.value_at;
    for (size_t at = 0; at < value_bytes; at += sizeof(Piece)) {
      const auto a = read<Piece>(value + at);
      const auto b = read<Piece>(neighbour + at);
      write(line + 2 * at, zip<2, false>(a, b));
      write(line + 2 * at + sizeof(Piece), zip<2, true>(a, b));
    }
  }
  return {block, from.block, scales};
}

}  // namespace sluice::cpu::SLUICE_ISA
