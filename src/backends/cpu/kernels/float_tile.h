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
  const uint8_t* streams[kPlanes];
  int passes;  // 0 stands still, and leaves the fetching to the hardware

  SLUICE_INLINE int step_for(int bytes_read) const {
    return passes == 0 ? 0 : tile_count(bytes_read, passes);
  }
};

SLUICE_INLINE void fetch(const uint8_t* address) { __builtin_prefetch(address, 0, 2); }

// Line k is at first + k / kPlanes * round_stride + k % kPlanes * plane_stride.
struct Lines {
  const uint8_t* first;
  size_t plane_stride;
  size_t round_stride;
};

// Calls body(k, line) for k from `first` to `end`, which are multiples of kPlanes. Zen 5 reads memory a
// quarter slower when fetches come too close together, so a body with little to do asks for idle slots after
// each.
template <int kLineBytes, int kIdleSlots = 0, typename Body>
SLUICE_INLINE void for_each_line(Lines lines, int first, int end, Lookahead& lookahead, Body body) {
  const ptrdiff_t step = lookahead.step_for(kLineBytes);
  const uint8_t* round = lines.first + first / kPlanes * lines.round_stride;
  ptrdiff_t ahead = 0;
  for (ptrdiff_t k = first; k < end; k += kPlanes, round += lines.round_stride, ahead += step) {
    SLUICE_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      SLUICE_UNROLL for (int byte = 0; byte < kLineBytes; byte += 64) {
        fetch(lookahead.streams[plane] + ahead + byte);
        SLUICE_UNROLL for (int slot = 0; slot < kIdleSlots; ++slot) asm volatile("nop");
      }
      body(k + plane, round + plane * lines.plane_stride);
    }
  }
  for (const uint8_t*& stream : lookahead.streams) stream += ahead;
}

// sums[r] += rows[r][k] * line k, for k from `first` to `end` in order.
template <typename Source, int kRows, int kVectors>
SLUICE_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* const (&rows)[kRows], Lines lines,
                              int first, int end, Lookahead& lookahead) {
  constexpr int kLineBytes = kVectors * kLanes * Source::kBytes;
  for_each_line<kLineBytes>(
      lines, first, end, lookahead, [&](ptrdiff_t k, const uint8_t* stored) SLUICE_LAMBDA {
        Floats line[kVectors];
        SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) line[v] = Source::vector(stored, v);
        SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats input = splat(rows[r][k]);
          SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              multiply_add(line[v], input, sums[r][v]);
        }
      });
}

SLUICE_INLINE int whole_rounds(int lines) { return tile_count(lines, kPlanes) * kPlanes; }

// Calls body(row, vector) for each register of a tile.
template <int kRows, int kVectors, typename Body>
SLUICE_INLINE void for_each_sum(Body body) {
  SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
