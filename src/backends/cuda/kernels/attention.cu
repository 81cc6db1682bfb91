// Paged attention on the tensor cores, in the manner of FlashAttention-2. One kernel serves prefill and
// decode: the query heads that share a KV head are rows of one tile. This file is compiled once for each of
// kAttentionShapes, whose index is SLUICE_SHAPE.
#include "backends/cuda/kernels/softmax.cuh"

namespace sluice::cuda {
namespace {

constexpr int kKeyDim = kAttentionShapes[SLUICE_SHAPE].key_dim;
constexpr int kValueDim = kAttentionShapes[SLUICE_SHAPE].value_dim;
constexpr bool kValuesInKeys = kAttentionShapes[SLUICE_SHAPE].values_in_keys;
constexpr int kValueParts = kAttentionShapes[SLUICE_SHAPE].value_parts();
constexpr int kQueries = kAttentionShapes[SLUICE_SHAPE].queries();
constexpr int kPositions = kAttentionShapes[SLUICE_SHAPE].positions();
constexpr int kTileBytes = kAttentionShapes[SLUICE_SHAPE].tile_bytes();
constexpr int kPartialFloats = kAttentionShapes[SLUICE_SHAPE].partial_floats();

constexpr int kWarps = kAttentionThreads / kWarpSize;
constexpr int kKeyRowBytes = 2 * kKeyDim;
constexpr int kValueRowBytes = kValuesInKeys ? kKeyRowBytes : 2 * kValueDim;
constexpr int kTilesAt = kQueries * kKeyRowBytes;
constexpr int kValuesAt = kValuesInKeys ? 0 : kPositions * kKeyRowBytes;
constexpr int kOwnColumns = kValueDim / kValueParts;
constexpr int kPages = ceil_div(kPositions, kPageTokens);

// Calls visit(row, chunk) for this thread's share of a tile's rows of `kChunks` chunks.
template <int kChunks, typename Visit>
SLUICE_DEVICE void for_each_chunk(Visit visit) {
#pragma unroll
  for (int first = 0; first < kPositions * kChunks; first += kAttentionThreads) {
    if constexpr (kAttentionThreads % kChunks == 0) {
      visit(first / kChunks + threadIdx.x / kChunks, threadIdx.x % kChunks);
    } else if (const int index = first + threadIdx.x; index < kPositions * kChunks) {
      visit(index / kChunks, index % kChunks);
    }
  }
}

// Brings tiles of one head's keys and values into shared memory as f16, one tile ahead of their use.
template <bool kFp8>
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
      widen<kKeyDim>(arrived, kTilesAt);
      if constexpr (!kValuesInKeys) widen<kValueDim>(arrived + kValuesAt / 2, kTilesAt + kValuesAt);
      __syncthreads();
    }
    return shared_address(dynamic_shared) + (kFp8 ? kTilesAt : arrived);
  }

 private:
  static constexpr int kShrink = kFp8 ? 2 : 1;

  SLUICE_DEVICE int stage_offset() const {
    return kTilesAt + (kFp8 ? kTileBytes : 0) + stage_ * (kTileBytes / kShrink);
  }

  // Positions outside the range become zeros. Their weights are 0, but the cache may hold NaN there.
  template <int kDim>
  SLUICE_DEVICE void copy(uint32_t target, const char* const (&pages)[kPages], int offset, int row_bytes,
                          int position) const {
    constexpr int kRowBytes = 2 * kDim / kShrink;
    const int first_row = kPositions < kPageTokens ? position % kPageTokens : 0;
    const auto each_chunk = [&](auto bytes_of, int stored_row_bytes) {
      for_each_chunk<kRowBytes / 16>([&](int row, int chunk) {
        const char* page = kPages > 1 && row >= kPageTokens ? pages[kPages - 1] : pages[0];
        cp_async(target + (kFp8 ? row * kRowBytes + chunk * 16 : swizzled<2 * kDim>(row, chunk)),
                 page + offset + first_row * stored_row_bytes +
                     (row % kPageTokens * stored_row_bytes + chunk * 16),
                 bytes_of(row, chunk));
      });
    };
    if (row_bytes == kRowBytes && position >= range_.first && position + kPositions - 1 <= range_.last) {
      each_chunk([](int, int) { return 16; }, kRowBytes);
    } else {
      each_chunk(
          [&](int row, int chunk) {
            return position + row >= range_.first && position + row <= range_.last && chunk * 16 < row_bytes
                       ? 16
                       : 0;
          },
          row_bytes);
    }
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

// One warp's 16 queries. Each lane works on two of them, 8 apart, which the arrays of two are for.
template <bool kFp8>
class QueryTile {
 public:
  SLUICE_DEVICE QueryTile(const AttentionParams& p, const AttentionWork& work, int kv_head)
      : p_(p), work_(work), kv_head_(kv_head) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = work.first_query + min(own_query(i), work.queries - 1);
      ranges_[i] = p.ranges[query / p.group];
      totals_[i] = SoftmaxTotal::of_head(p, kv_head * p.group + query % p.group);
    }
  }

  SLUICE_DEVICE void start_split() {
    highest_[0] = highest_[1] = kNoScore;
    sums_[0] = sums_[1] = 0;
#pragma unroll
    for (float4& value : values_) value = {};
  }

  // A tile that a query does not attend to changes none of its bits, so it makes no difference who shares its
  // warp.
  SLUICE_DEVICE void attend(uint32_t tile, int position) {
    const int last = position + kPositions - 1;
    const bool overlaps =
        min(ranges_[0].first, ranges_[1].first) <= last && max(ranges_[0].last, ranges_[1].last) >= position;
    if (first_query() >= work_.queries || !__any_sync(kAllLanes, overlaps)) return;
    float4 scores[kPositions / 8] = {};
    multiply_keys(tile, scores);

    float factor = p_.scale * (kFp8 ? kFp8Factor : 1);
    if (p_.soft_cap != 0) {
      const float inner = factor * fast_reciprocal(p_.soft_cap);
#pragma unroll
      for (float4& four : scores) four = each([&](float score) { return fast_tanh(score * inner); }, four);
      factor = p_.soft_cap;
    }
    if (kKeyDim <= kMaxBiasedKeyDim && p_.position_bias != nullptr) {
      add_position_bias(position, factor, scores);
      factor = 1;
    }
    if (max(ranges_[0].first, ranges_[1].first) > position || min(ranges_[0].last, ranges_[1].last) < last)
      mask(position, scores);
    exponentiate(factor * kLog2E, scores);
    multiply_values(tile + kValuesAt, scores);
  }

  // Stores the split, for the merging kernel or merged with the block's earlier ones.
  SLUICE_DEVICE void end_split(bool is_first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = warp_sum<4>(sums_[i]);
      if (own_query(i) >= work_.queries) continue;
      const bool is_apart = work_.partial >= 0;
      const SplitWeights weights = is_apart ? SplitWeights{0, 1} : totals_[i].add(highest_[i], sum);
      float* row = is_apart ? p_.partials + static_cast<int64_t>(
                                                (work_.partial + own_query(i)) * p_.cache.heads + kv_head_) *
                                                kPartialFloats
                            : p_.totals + (blockIdx.x * kQueries + own_query(i)) * kPartialFloats;
      auto* pairs = reinterpret_cast<float2*>(row + first_column()) + lane_index() % 4;
#pragma unroll
      for (int n = 0; n < kOwnColumns / 8; ++n) {
        const float2 earlier = is_first ? float2{} : pairs[4 * n];
        pairs[4 * n] = {weights.merged(earlier.x, i == 0 ? values_[n].x : values_[n].z),
                        weights.merged(earlier.y, i == 0 ? values_[n].y : values_[n].w)};
      }
      if (lane_index() % 4 == 0 && first_column() == 0) {
        *reinterpret_cast<float2*>(row + kValueDim) =
            is_apart ? float2{highest_[i], sum} : float2{totals_[i].highest, totals_[i].sum};
      }
    }
  }

 private:
  static SLUICE_DEVICE int first_query() { return warp_index() / kValueParts * 16; }
  static SLUICE_DEVICE int own_query(int i) { return first_query() + lane_index() / 4 + 8 * i; }
  static SLUICE_DEVICE int first_column() { return warp_index() % kValueParts * kOwnColumns; }

  // Four steps of 16 columns span the swizzle's 128 bytes, so the addresses of all others are constant
  // offsets.
  static SLUICE_DEVICE void multiply_keys(uint32_t keys, float4 (&scores)[kPositions / 8]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
      const uint4 queries =
          ldmatrix(shared_address(dynamic_shared) + step / 4 * 128 +
                   swizzled<kKeyRowBytes>(first_query() + lane % 16, step % 4 * 2 + lane / 16));
      const uint32_t own =
          keys + swizzled<kKeyRowBytes>(lane % 8 + lane / 16 * 8, step % 4 * 2 + lane / 8 % 2);
#pragma unroll
      for (int n = 0; n < kPositions / 8; n += 2) {
        const uint4 four = ldmatrix(own + step / 4 * 128 + n * 8 * kKeyRowBytes);
        mma<Dtype::kF16>(scores[n], queries, four.x, four.y);
        mma<Dtype::kF16>(scores[n + 1], queries, four.z, four.w);
      }
    }
  }

  SLUICE_DEVICE void add_position_bias(int position, float factor, float4 (&scores)[kPositions / 8]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = work_.first_query + min(own_query(i), work_.queries - 1);
      const float* centre = p_.position_bias +
                            (kv_head_ * p_.group + query % p_.group) * (2 * p_.bias_reach + 1) +
                            p_.bias_reach;
      const int distance = position + lane_index() % 4 * 2 - p_.rows[query / p_.group].position;
      const auto add = [&](float& score, int column) {
        score = fmaf(score, factor, centre[min(max(distance + column, -p_.bias_reach), p_.bias_reach)]);
      };
#pragma unroll
      for (int n = 0; n < kPositions / 8; ++n) {
        add(i == 0 ? scores[n].x : scores[n].z, 8 * n);
        add(i == 0 ? scores[n].y : scores[n].w, 8 * n + 1);
      }
    }
  }

  SLUICE_DEVICE void mask(int position, float4 (&scores)[kPositions / 8]) const {
#pragma unroll
    for (int n = 0; n < kPositions / 8; ++n) {
      const auto masked = [&](float score, int i, int column) {
        const int at = position + n * 8 + lane_index() % 4 * 2 + column;
        return at >= ranges_[i].first && at <= ranges_[i].last ? score : -infinity();
      };
      float4& four = scores[n];
      four = {masked(four.x, 0, 0), masked(four.y, 0, 1), masked(four.z, 1, 0), masked(four.w, 1, 1)};
    }
  }

  // The online softmax: turns scores into weights, and rescales what has been summed.
  SLUICE_DEVICE void exponentiate(float factor, float4 (&scores)[kPositions / 8]) {
    float top[2] = {-infinity(), -infinity()};
#pragma unroll
    for (const float4& four : scores) {
      top[0] = fmaxf(top[0], fmaxf(four.x, four.y));
      top[1] = fmaxf(top[1], fmaxf(four.z, four.w));
    }
    float shrink[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      top[i] = fmaxf(highest_[i], warp_max<4>(top[i]) * factor);
      shrink[i] = fast_exp2(highest_[i] - top[i]);
      highest_[i] = top[i];
      sums_[i] *= shrink[i];
    }
    if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (float4& v : values_) v = {v.x * shrink[0], v.y * shrink[0], v.z * shrink[1], v.w * shrink[1]};
    }
#pragma unroll
    for (float4& four : scores) {
      four = each([&](float score, float best) { return fast_exp2(fmaf(score, factor, -best)); }, four,
                  float4{top[0], top[0], top[1], top[1]});
      sums_[0] += four.x + four.y;
      sums_[1] += four.z + four.w;
    }
  }

  SLUICE_DEVICE void multiply_values(uint32_t values, const float4 (&weights)[kPositions / 8]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kPositions / 16; ++step) {
      const float4 &left = weights[2 * step], &right = weights[2 * step + 1];
      const uint4 packed = {pack_f16(left.x, left.y), pack_f16(left.z, left.w), pack_f16(right.x, right.y),
                            pack_f16(right.z, right.w)};
#pragma unroll
      for (int n = 0; n < kOwnColumns / 8; n += 2) {
        const uint32_t own =
            values + 2 * first_column() + swizzled<kValueRowBytes>(lane % 16, n % 8 + lane / 16);
        const uint4 four = ldmatrix_transposed(own + n / 8 * 128 + step * 16 * kValueRowBytes);
        mma<Dtype::kF16>(values_[n], packed, four.x, four.y);
        mma<Dtype::kF16>(values_[n + 1], packed, four.z, four.w);
      }
    }
  }

  const AttentionParams& p_;
  const AttentionWork& work_;
  const int kv_head_;
  KvRange ranges_[2];
  SoftmaxTotal totals_[2];
  float highest_[2];  // these three are of the present split
  float sums_[2];
  float4 values_[kOwnColumns / 8];
};

SLUICE_DEVICE void load_queries(const AttentionParams& p, const AttentionWork& work, int kv_head) {
  const int dim = p.cache.key_dim;
#pragma unroll 2
  for (int row = warp_index(); row < round_up(work.queries, 16); row += kWarps) {
    const int query = work.first_query + min(row, work.queries - 1);
    const float* source = row_of(p.queries, query / p.group) + (kv_head * p.group + query % p.group) * dim;
#pragma unroll
    for (int first = 0; first < kKeyDim; first += 2 * kWarpSize) {
      const int column = first + 2 * lane_index();
      *reinterpret_cast<uint32_t*>(dynamic_shared + swizzled<kKeyRowBytes>(row, column / 8) +
                                   column % 8 * 2) =
          pack_f16_saturated(column < dim ? __ldg(source + column) : 0,
                             column + 1 < dim ? __ldg(source + column + 1) : 0);
    }
  }
}

SLUICE_DEVICE void write_output(const AttentionParams& p, const AttentionWork& work, int kv_head) {
  const int dim = p.cache.value_dim;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < work.queries; row += kAttentionThreads / 8) {
    const float* total = p.totals + (blockIdx.x * kQueries + row) * kPartialFloats;
    const float factor = SoftmaxTotal{0, total[kValueDim + 1]}.normalizer(p.cache);
    const int query = work.first_query + row;
    void* output = row_of(p.output, query / p.group);
    const int first = (kv_head * p.group + query % p.group) * dim;
    if (dim % 4 != 0) {
      for (int i = threadIdx.x % 8; i < dim; i += 8)
        store(output, p.output.dtype, first + i, total[i] * factor);
      continue;
    }
    for (int i = threadIdx.x % 8; i < dim / 4; i += 8) {
      store4(output, p.output.dtype, first / 4 + i,
             each([&](float sum) { return sum * factor; }, reinterpret_cast<const float4*>(total)[i]));
    }
  }
}

template <bool kFp8>
SLUICE_DEVICE void attention(const AttentionParams& p) {
  for (int item = blockIdx.x; item < p.work.size() * p.cache.heads; item += gridDim.x) {
    const AttentionWork work = p.work[item / p.cache.heads];
    const int kv_head = item % p.cache.heads;
    KvLoader<kFp8> loader(p, work, kv_head);
    int position = work.range.first / kPositions * kPositions;
    loader.prefetch(position);
    load_queries(p, work, kv_head);

    QueryTile<kFp8> tile(p, work, kv_head);
    for (bool is_first = true; position <= work.range.last; is_first = false) {
      tile.start_split();
      const int end = min(p.splits.start_of(p.splits.index_of(position) + 1), work.range.last + 1);
#pragma unroll 1
      for (; position < end; position += kPositions) tile.attend(loader.advance(position), position);
      tile.end_split(is_first);
    }
    __syncthreads();
    if (work.partial < 0) write_output(p, work, kv_head);
  }
  cp_async_wait<0>();
}

}  // namespace

#define SLUICE_JOIN(dim, suffix) attention_##dim##suffix
#define SLUICE_ATTENTION(dim, suffix, fp8)                                       \
  extern "C" __global__ void __launch_bounds__(kAttentionThreads)                \
      SLUICE_JOIN(dim, suffix)(const __grid_constant__ AttentionParams params) { \
    static_assert(dim == kKeyDim);                                               \
    attention<fp8>(params);                                                      \
  }

SLUICE_ATTENTION(SLUICE_KEY_DIM, _f16, false)
SLUICE_ATTENTION(SLUICE_KEY_DIM, _fp8, true)

}  // namespace sluice::cuda
