// The inner loop that float projections and attention share.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace sluice::cpu::SLUICE_ISA {

// A source reads the vectors of one line of a stored matrix.
struct F32Source {
  static constexpr int kBytes = 4;
  static SLUICE_INLINE Floats vector(const uint8_t* line, int index) {
    return read<Floats>(line + index * sizeof(Floats));
  }
};

struct F16Source {
  static constexpr int kBytes = 2;
  static SLUICE_INLINE Floats vector(const uint8_t* line, int index) {
    return widen(read<Halves>(line + index * sizeof(Halves)));
  }
};

struct E4M3Source {
  static constexpr int kBytes = 1;
  static SLUICE_INLINE Floats vector(const uint8_t* line, int index) {
    return widen_e4m3(line + index * kLanes);
  }
};

struct BF16Source {
  static constexpr int kBytes = 2;
  static SLUICE_INLINE Floats vector(const uint8_t* line, int index) {
    const auto pair = read<Words>(line + index / 2 * sizeof(Words));
    return as<Floats>(index % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
  }
};

// Fetches what comes next while the present data is worked on, so that memory and arithmetic overlap. When
// the present data is read in several passes, the fetching is spread over all of them.
struct Lookahead {
  const uint8_t* next;
  int passes;

  SLUICE_INLINE int step_for(int bytes_read) const { return tile_count(bytes_read, passes); }
  SLUICE_INLINE void fetch(int offset) const { __builtin_prefetch(next + offset, 0, 2); }

  template <int kBytesRead>
  SLUICE_INLINE void advance(int step) {
    constexpr int kLines = (kBytesRead + 63) / 64;
    SLUICE_UNROLL for (int line = 0; line < kLines; ++line) fetch(line * 64);
    next += step;
  }
};

// sums[r] += rows[r][k] * line k, for k from `first` to `end` in order. `lines` is line `first`.
template <typename Source, int kRows, int kVectors>
SLUICE_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* const (&rows)[kRows], int first,
                              int end, const uint8_t* lines, size_t line_stride,
                              Lookahead& shared_lookahead) {
  constexpr int kLineBytes = kVectors * kLanes * Source::kBytes;
  Lookahead lookahead = shared_lookahead;
  const int step = lookahead.step_for(kLineBytes);
  _Pragma("GCC unroll 2") for (ptrdiff_t k = first; k < end; ++k, lines += line_stride) {
    lookahead.advance<kLineBytes>(step);
    Floats line[kVectors];
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) line[v] = Source::vector(lines, v);
    SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats input = splat(rows[r][k]);
      SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(line[v], input, sums[r][v]);
    }
  }
  shared_lookahead = lookahead;
}

// Calls body(row, vector) for each register of a tile.
template <int kRows, int kVectors, typename Body>
SLUICE_INLINE void for_each_sum(Body body) {
  SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
