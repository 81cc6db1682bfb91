// Paged attention on the tensor cores, in the manner of FlashAttention-2. The query heads that share a KV
// head are rows of one tile. Prefill's larger tile does the same arithmetic for each query as decode's. This
// file is compiled once for each of kAttentionShapes, whose index is SLUICE_SHAPE.
#include "backends/cuda/kernels/kv_loader.cuh"
#include "backends/cuda/kernels/softmax.cuh"

namespace sluice::cuda {
namespace {

constexpr int kValueParts = kAttentionShapes[SLUICE_SHAPE].value_parts();
constexpr int kPartialFloats = kAttentionShapes[SLUICE_SHAPE].partial_floats();
constexpr int kTileQueries = kAttentionShapes[SLUICE_SHAPE].queries();
constexpr int kWarps = kAttentionThreads / kWarpSize;
constexpr int kQueriesAt = 2 * kTileBytes;
constexpr int kOwnColumns = kValueDim / kValueParts;

using Scores = float4[kPositions / 8];

// One warp's kTiles tiles of 16 queries. Each lane works on two queries of a tile, 8 apart, which are entries
// 2 * tile and 2 * tile + 1 of the arrays of kOwn.
template <bool kFp8, int kTiles>
class QueryTiles {
 public:
  SLUICE_DEVICE QueryTiles(const AttentionParams& p, const AttentionWork& work, int kv_head)
      : p_(p), work_(work), kv_head_(kv_head) {
    const KvRange range = p.ranges[query_of_row(first_query() + lane_index() % (16 * kTiles)) / p.group];
    any_ = {__reduce_min_sync(kAllLanes, range.first), __reduce_max_sync(kAllLanes, range.last)};
    all_ = {__reduce_max_sync(kAllLanes, range.first), __reduce_min_sync(kAllLanes, range.last)};
    if (first_query() >= work.queries) any_ = {0, -1};
  }

  SLUICE_DEVICE void start_split() {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) highest_[i] = kNoScore, sums_[i] = 0;
#pragma unroll
    for (auto& tile : values_) {
#pragma unroll
      for (float4& value : tile) value = {};
    }
  }

  // A tile that a query does not attend to changes none of its bits, so it makes no difference who shares its
  // warp.
  SLUICE_DEVICE void attend(uint32_t keys, int position) {
    const int last = position + kPositions - 1;
    if (any_.first > last || any_.last < position) return;
    Scores scores[kTiles] = {};
    multiply_keys(keys, scores);

    float factor = p_.scale * (kFp8 ? kFp8Factor : 1);
    if (p_.soft_cap != 0) {
      const float inner = factor * fast_reciprocal(p_.soft_cap);
#pragma unroll
      for (Scores& tile : scores) {
#pragma unroll
        for (float4& four : tile) four = each([&](float score) { return fast_tanh(score * inner); }, four);
      }
      factor = p_.soft_cap;
    }
    if (kKeyDim <= kMaxBiasedKeyDim && p_.position_bias != nullptr) {
      add_position_bias(position, factor, scores);
      factor = 1;
    }
    if (all_.first > position || all_.last < last) mask(position, scores);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) exponentiate(tile, factor * kLog2E, scores[tile]);
    multiply_values(keys + kValuesAt, scores);
  }

  // Stores the split, for the merging kernel or merged with the block's earlier ones.
  SLUICE_DEVICE void end_split(bool is_first) {
    const bool is_apart = work_.partial >= 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float sum = warp_sum<4>(sums_[i]);
      if (own_query(i) >= work_.queries) continue;
      float* row =
          is_apart ? p_.partials +
                         static_cast<int64_t>((work_.partial + own_query(i)) * p_.cache.heads + kv_head_) *
                             kPartialFloats
                   : p_.totals + (blockIdx.x * kTiles * kTileQueries + own_query(i)) * kPartialFloats;
      // Each lane keeps a copy of its own, so that none waits for another and no register holds it meanwhile.
      auto* kept = reinterpret_cast<SoftmaxTotal*>(row + kValueDim) + warp_index() % kValueParts * 4 +
                   lane_index() % 4;
      SoftmaxTotal total = is_apart   ? SoftmaxTotal{highest_[i], sum}
                           : is_first ? SoftmaxTotal::of_head(p_, head_of(i))
                                      : *kept;
      const SplitWeights weights = is_apart ? SplitWeights{0, 1} : total.add(highest_[i], sum);
      *kept = total;
      auto* pairs = reinterpret_cast<float2*>(row + first_column()) + lane_index() % 4;
#pragma unroll
      for (int n = 0; n < kOwnColumns / 8; ++n) {
        const float2 earlier = is_first ? float2{} : pairs[4 * n];
        const float4& four = values_[i / 2][n];
        pairs[4 * n] = {weights.merged(earlier.x, i % 2 == 0 ? four.x : four.z),
                        weights.merged(earlier.y, i % 2 == 0 ? four.y : four.w)};
      }
    }
  }

 private:
  static constexpr int kOwn = 2 * kTiles;

  static SLUICE_DEVICE int first_query() { return warp_index() / kValueParts * 16 * kTiles; }
  static SLUICE_DEVICE int own_query(int i) { return first_query() + lane_index() / 4 + 8 * i; }
  static SLUICE_DEVICE int first_column() { return warp_index() % kValueParts * kOwnColumns; }

  // A row past the work's last query repeats that one.
  SLUICE_DEVICE int query_of_row(int row) const { return work_.first_query + min(row, work_.queries - 1); }
  SLUICE_DEVICE int query_of(int i) const { return query_of_row(own_query(i)); }
  SLUICE_DEVICE int head_of(int i) const { return kv_head_ * p_.group + query_of(i) % p_.group; }
  SLUICE_DEVICE KvRange range_of(int i) const { return p_.ranges[query_of(i) / p_.group]; }

  // Calls visit(score, its position's distance from the tile's first) for query `i`.
  template <typename Visit>
  static SLUICE_DEVICE void for_each_score(int i, Scores (&scores)[kTiles], Visit visit) {
#pragma unroll
    for (int n = 0; n < kPositions / 8; ++n) {
      float4& four = scores[i / 2][n];
      visit(i % 2 == 0 ? four.x : four.z, 8 * n + lane_index() % 4 * 2);
      visit(i % 2 == 0 ? four.y : four.w, 8 * n + lane_index() % 4 * 2 + 1);
    }
  }

  // Four steps of 16 columns span the swizzle's 128 bytes, so the addresses of all others are constant
  // offsets.
  static SLUICE_DEVICE void multiply_keys(uint32_t keys, Scores (&scores)[kTiles]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
      uint4 queries[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        queries[tile] =
            ldmatrix(shared_address(dynamic_shared) + kQueriesAt + step / 4 * 128 + tile * 16 * kKeyRowBytes +
                     swizzled<kKeyRowBytes>(first_query() + lane % 16, step % 4 * 2 + lane / 16));
      }
      const uint32_t own =
          keys + swizzled<kKeyRowBytes>(lane % 8 + lane / 16 * 8, step % 4 * 2 + lane / 8 % 2);
#pragma unroll
      for (int n = 0; n < kPositions / 8; n += 2) {
        const uint4 four = ldmatrix(own + step / 4 * 128 + n * 8 * kKeyRowBytes);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma<Dtype::kF16>(scores[tile][n], queries[tile], four.x, four.y);
          mma<Dtype::kF16>(scores[tile][n + 1], queries[tile], four.z, four.w);
        }
      }
    }
  }

  SLUICE_DEVICE void add_position_bias(int position, float factor, Scores (&scores)[kTiles]) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float* centre = p_.position_bias + head_of(i) * (2 * p_.bias_reach + 1) + p_.bias_reach;
      const int distance = position - p_.rows[query_of(i) / p_.group].position;
      for_each_score(i, scores, [&](float& score, int column) {
        score = fmaf(score, factor, centre[min(max(distance + column, -p_.bias_reach), p_.bias_reach)]);
      });
    }
  }

  // Few tiles need it, so the ranges are read again and take no registers in between.
  SLUICE_DEVICE void mask(int position, Scores (&scores)[kTiles]) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const KvRange range = range_of(i);
      for_each_score(i, scores, [&](float& score, int column) {
        if (position + column < range.first || position + column > range.last) score = -infinity();
      });
    }
  }

  // The online softmax: turns scores into weights, and rescales what has been summed.
  SLUICE_DEVICE void exponentiate(int tile, float factor, Scores& scores) {
    float* highest = highest_ + 2 * tile;
    float* sums = sums_ + 2 * tile;
    float top[2] = {-infinity(), -infinity()};
#pragma unroll
    for (const float4& four : scores) {
      top[0] = fmaxf(top[0], fmaxf(four.x, four.y));
      top[1] = fmaxf(top[1], fmaxf(four.z, four.w));
    }
    float shrink[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      top[i] = fmaxf(highest[i], warp_max<4>(top[i]) * factor);
      shrink[i] = fast_exp2(highest[i] - top[i]);
      highest[i] = top[i];
      sums[i] *= shrink[i];
    }
    if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (float4& v : values_[tile])
        v = {v.x * shrink[0], v.y * shrink[0], v.z * shrink[1], v.w * shrink[1]};
    }
#pragma unroll
    for (float4& four : scores) {
      four = each([&](float score, float best) { return fast_exp2(fmaf(score, factor, -best)); }, four,
                  float4{top[0], top[0], top[1], top[1]});
      sums[0] += four.x + four.y;
      sums[1] += four.z + four.w;
    }
  }

  SLUICE_DEVICE void multiply_values(uint32_t values, const Scores (&weights)[kTiles]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kPositions / 16; ++step) {
      uint4 packed[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        packed[tile] = as_f16_operand(weights[tile][2 * step], weights[tile][2 * step + 1]);
#pragma unroll
      for (int n = 0; n < kOwnColumns / 8; n += 2) {
        const uint32_t own =
            values + 2 * first_column() + swizzled<kValueRowBytes>(lane % 16, n % 8 + lane / 16);
        const uint4 four = ldmatrix_transposed(own + n / 8 * 128 + step * 16 * kValueRowBytes);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma<Dtype::kF16>(values_[tile][n], packed[tile], four.x, four.y);
          mma<Dtype::kF16>(values_[tile][n + 1], packed[tile], four.z, four.w);
        }
      }
    }
  }

  const AttentionParams& p_;
  const AttentionWork& work_;
  const int kv_head_;
  KvRange any_;          // the positions that some of the warp's queries attend to
  KvRange all_;          // and those that all do
  float highest_[kOwn];  // these three are of the present split
  float sums_[kOwn];
  float4 values_[kTiles][kOwnColumns / 8];
};

template <int kTiles>
SLUICE_DEVICE void load_queries(const AttentionParams& p, const AttentionWork& work, int kv_head) {
  const int dim = p.cache.key_dim;
#pragma unroll 2
  for (int row = warp_index(); row < round_up(work.queries, 16 * kTiles); row += kWarps) {
    const int query = work.first_query + min(row, work.queries - 1);
    const float* source = row_of(p.queries, query / p.group) + (kv_head * p.group + query % p.group) * dim;
#pragma unroll
    for (int first = 0; first < kKeyDim; first += 2 * kWarpSize) {
      const int column = first + 2 * lane_index();
      *reinterpret_cast<uint32_t*>(dynamic_shared + kQueriesAt + swizzled<kKeyRowBytes>(row, column / 8) +
                                   column % 8 * 2) =
          pack_f16_saturated(column < dim ? __ldg(source + column) : 0,
                             column + 1 < dim ? __ldg(source + column + 1) : 0);
    }
  }
}

template <int kTiles>
SLUICE_DEVICE void write_output(const AttentionParams& p, const AttentionWork& work, int kv_head) {
  const int dim = p.cache.value_dim;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < work.queries; row += kAttentionThreads / 8) {
    const float* total = p.totals + (blockIdx.x * kTiles * kTileQueries + row) * kPartialFloats;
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

template <bool kFp8, int kTiles>
SLUICE_DEVICE void attention(const AttentionParams& p) {
  for (int item = blockIdx.x; item < p.work.size() * p.cache.heads; item += gridDim.x) {
    const AttentionWork& work = p.work[item / p.cache.heads];
    const int kv_head = item % p.cache.heads;
    KvLoader<kFp8, kTiles == 1> loader(p, work, kv_head);
    int position = work.range.first / kPositions * kPositions;
    loader.prefetch(position);
    load_queries<kTiles>(p, work, kv_head);

    QueryTiles<kFp8, kTiles> tile(p, work, kv_head);
    for (bool is_first = true; position <= work.range.last; is_first = false) {
      tile.start_split();
      const int end = min(p.splits.start_of(p.splits.index_of(position) + 1), work.range.last + 1);
#pragma unroll 1
      for (; position < end; position += kPositions) tile.attend(loader.advance(position), position);
      tile.end_split(is_first);
    }
    __syncthreads();
    if (work.partial < 0) write_output<kTiles>(p, work, kv_head);
  }
  cp_async_wait<0>();
}

}  // namespace

#define SLUICE_JOIN(dim, suffix) attention_##dim##suffix
#define SLUICE_ATTENTION(dim, suffix, fp8, tiles)                                \
  extern "C" __global__ void __launch_bounds__(kAttentionThreads)                \
      SLUICE_JOIN(dim, suffix)(const __grid_constant__ AttentionParams params) { \
    static_assert(dim == kKeyDim);                                               \
    attention<fp8, tiles>(params);                                               \
  }

SLUICE_ATTENTION(SLUICE_KEY_DIM, _f16, false, 1)
SLUICE_ATTENTION(SLUICE_KEY_DIM, _fp8, true, 1)
#if SLUICE_KEY_DIM <= 128
SLUICE_ATTENTION(SLUICE_KEY_DIM, _prefill_f16, false, 2)
SLUICE_ATTENTION(SLUICE_KEY_DIM, _prefill_fp8, true, 2)
#endif

}  // namespace sluice::cuda
