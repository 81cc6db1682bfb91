// How attention.cu brings keys and values into shared memory, for the shape of index SLUICE_SHAPE.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/device.cuh"

namespace sluice::cuda {

constexpr int kKeyDim = kAttentionShapes[SLUICE_SHAPE].key_dim;
constexpr int kValueDim = kAttentionShapes[SLUICE_SHAPE].value_dim;
constexpr bool kValuesInKeys = kAttentionShapes[SLUICE_SHAPE].values_in_keys;
constexpr int kPositions = kAttentionShapes[SLUICE_SHAPE].positions();
constexpr int kTileBytes = kAttentionShapes[SLUICE_SHAPE].tile_bytes();

constexpr int kKeyRowBytes = 2 * kKeyDim;
constexpr int kValueRowBytes = kValuesInKeys ? kKeyRowBytes : 2 * kValueDim;
constexpr int kValuesAt = kValuesInKeys ? 0 : kPositions * kKeyRowBytes;
constexpr int kPages = ceil_div(kPositions, kPageTokens);

// Calls visit(row, chunk) for this thread's share of a tile's rows of `kChunks` chunks.
template <int kChunks, bool kUnrolled = true, typename Visit>
SLUICE_DEVICE void for_each_chunk(Visit visit) {
#pragma unroll(kUnrolled ? kPositions* kChunks : 1)
  for (int first = 0; first < kPositions * kChunks; first += kAttentionThreads) {
    if constexpr (kAttentionThreads % kChunks == 0) {
      visit(first / kChunks + threadIdx.x / kChunks, threadIdx.x % kChunks);
    } else if (const int index = first + threadIdx.x; index < kPositions * kChunks) {
      visit(index / kChunks, index % kChunks);
    }
  }
}

// Brings tiles of one head's keys and values to the start of shared memory as f16, one tile ahead of their
// use.
// With kUnrollsEdges, the offsets for a tile that is only partly in range take registers in the whole main
// loop.
template <bool kFp8, bool kUnrollsEdges>
class KvLoader {
 public:
  SLUICE_DEVICE KvLoader(const AttentionParams& p, const AttentionWork& work, int head)
      : cache_(p.cache), pages_(p.pages.data() + work.block_table), range_(work.range), head_(head) {}

  SLUICE_DEVICE void prefetch(int position) {
    stage_ ^= 1;
    if (position <= range_.last) {
      const char* pages[kPages];
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        const int inside = min(max(position + i * kPageTokens, range_.first), range_.last);
        pages[i] = cache_.keys(__ldg(pages_ + inside / kPageTokens), head_);
      }
      const uint32_t target = shared_address(dynamic_shared) + stage_offset();
      copy<kKeyDim>(target, pages, 0, cache_.key_row_bytes, position);
      if constexpr (!kValuesInKeys) {
        const bool in_keys = cache_.value_row_bytes == 0;
        copy<kValueDim>(target + kValuesAt / kShrink, pages, in_keys ? 0 : kPageTokens * cache_.key_row_bytes,
                        in_keys ? cache_.key_row_bytes : cache_.value_row_bytes, position);
      }
    }
    cp_async_commit();
  }

  // Waits for the tile at `position`, starts on the next, and returns the address of the first.
  SLUICE_DEVICE uint32_t advance(int position) {
    cp_async_wait<0>();
    __syncthreads();
    const int arrived = stage_offset();
    prefetch(position + kPositions);
    if constexpr (kFp8) {
      widen<kKeyDim>(arrived, 0);
      if constexpr (!kValuesInKeys) widen<kValueDim>(arrived + kValuesAt / 2, kValuesAt);
      __syncthreads();
    }
    return shared_address(dynamic_shared) + (kFp8 ? 0 : arrived);
  }

 private:
  static constexpr int kShrink = kFp8 ? 2 : 1;

  SLUICE_DEVICE int stage_offset() const { return (kFp8 ? kTileBytes : 0) + stage_ * (kTileBytes / kShrink); }

  // Positions outside the range become zeros. Their weights are 0, but the cache may hold NaN there.
  template <int kDim>
  SLUICE_DEVICE void copy(uint32_t target, const char* const (&pages)[kPages], int offset, int row_bytes,
                          int position) const {
    constexpr int kRowBytes = 2 * kDim / kShrink;
    const int first_row = kPositions < kPageTokens ? position % kPageTokens : 0;
    const auto copy_chunk = [&](int row, int chunk, int stored_row_bytes, int bytes) {
      const char* page = kPages > 1 && row >= kPageTokens ? pages[kPages - 1] : pages[0];
      cp_async(
          target + (kFp8 ? row * kRowBytes + chunk * 16 : swizzled<2 * kDim>(row, chunk)),
          page + offset + first_row * stored_row_bytes + (row % kPageTokens * stored_row_bytes + chunk * 16),
          bytes);
    };
    if (row_bytes == kRowBytes && position >= range_.first && position + kPositions - 1 <= range_.last) {
      for_each_chunk<kRowBytes / 16>([&](int row, int chunk) { copy_chunk(row, chunk, kRowBytes, 16); });
      return;
    }
    for_each_chunk<kRowBytes / 16, kUnrollsEdges>([&](int row, int chunk) {
      const bool is_inside =
          position + row >= range_.first && position + row <= range_.last && chunk * 16 < row_bytes;
      copy_chunk(row, chunk, row_bytes, is_inside ? 16 : 0);
    });
  }

  template <int kDim>
  static SLUICE_DEVICE void widen(int source, int target) {
    const auto two = [](uint32_t word, int selector) {
      const uint32_t high_bytes = __byte_perm(word, 0, selector);
      return (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3F803F80);
    };
    for_each_chunk<kDim / 8>([&](int row, int chunk) {
      const uint2 codes = *reinterpret_cast<const uint2*>(dynamic_shared + source + row * kDim + chunk * 8);
      *reinterpret_cast<uint4*>(dynamic_shared + target + swizzled<2 * kDim>(row, chunk)) = {
          two(codes.x, 0x1404), two(codes.x, 0x3424), two(codes.y, 0x1404), two(codes.y, 0x3424)};
    });
  }

  const KvLayer& cache_;
  const int* pages_;
  const KvRange range_;
  const int head_;
  int stage_ = 1;
};

}  // namespace sluice::cuda
