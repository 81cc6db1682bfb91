// The inner loop that float matmuls and attention share.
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

// Software prefetching, so that memory and arithmetic overlap. When the current data is read in several
// passes, prefetching the next is spread over all of them.
struct Prefetcher {
  const uint8_t* streams[kStreams];
  int passes;  // 0 leaves it to the hardware prefetcher

  SLUICE_INLINE int step_for(int bytes_read) const {
    return passes == 0 ? 0 : tile_count(bytes_read, passes);
  }
};

SLUICE_INLINE void prefetch(const uint8_t* address) { __builtin_prefetch(address, 0, 2); }

// Line k is at first + k / kStreams * round_stride + k % kStreams * stream_stride.
struct Lines {
  const uint8_t* first;
  size_t stream_stride;
  size_t round_stride;
};

struct DoNothing {
  SLUICE_INLINE void operator()(ptrdiff_t) const {}
};

// Calls body(k, line) for k from `first` to `end`, which are multiples of kStreams, and end_round(k) after
// the kStreams lines from k. Zen 5 reads memory a quarter slower when prefetches come too close together, so
// a short body asks for NOPs after each.
template <int kLineBytes, int kIdleSlots = 0, typename Body, typename EndRound = DoNothing>
SLUICE_INLINE void for_each_line(Lines lines, int first, int end, Prefetcher& prefetcher, Body body,
                                 EndRound end_round = {}) {
  const ptrdiff_t step = prefetcher.step_for(kLineBytes);
  const uint8_t* round = lines.first + first / kStreams * lines.round_stride;
  ptrdiff_t ahead = 0;
  for (ptrdiff_t k = first; k < end; k += kStreams, round += lines.round_stride, ahead += step) {
    SLUICE_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      SLUICE_UNROLL for (int byte = 0; byte < kLineBytes; byte += 64) {
        prefetch(prefetcher.streams[stream] + ahead + byte);
        SLUICE_UNROLL for (int slot = 0; slot < kIdleSlots; ++slot) asm volatile("nop");
      }
      body(k + stream, round + stream * lines.stream_stride);
    }
    end_round(k);
  }
  for (const uint8_t*& stream : prefetcher.streams) stream += ahead;
}

// sums[r] += rows[r][k] * line k, for k from `first` to `end` in order.
template <typename Source, int kRows, int kVectors>
SLUICE_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* const (&rows)[kRows], Lines lines,
                              int first, int end, Prefetcher& prefetcher) {
  constexpr int kLineBytes = kVectors * kLanes * Source::kBytes;
  for_each_line<kLineBytes>(
      lines, first, end, prefetcher, [&](ptrdiff_t k, const uint8_t* stored) SLUICE_LAMBDA {
        Floats line[kVectors];
        SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) line[v] = Source::vector(stored, v);
        SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats input = splat(rows[r][k]);
          SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              multiply_add(line[v], input, sums[r][v]);
        }
      });
}

SLUICE_INLINE int whole_rounds(int lines) { return tile_count(lines, kStreams) * kStreams; }

// Calls body(row, vector) for each register of a tile.
template <int kRows, int kVectors, typename Body>
SLUICE_INLINE void for_each_sum(Body body) {
  SLUICE_UNROLL for (int r = 0; r < kRows; ++r) {
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
