// output = input x weights^T on the tensor cores. This file is compiled once for each Format, as
// SLUICE_FORMAT.
//
// The weights are `mma`'s A operand and the tokens its B operand, so a decode step pads its rows to 8 and not
// to 16, and each weight is dequantized once for all of a tile's tokens.
#include "backends/cuda/kernels/formats.cuh"

namespace sluice::cuda {
namespace {

constexpr Format kFormat = Format::SLUICE_FORMAT;
using Reader = RecordReader<kFormat>;

template <int kOutputs, int kTokens>
class Gemm {
 public:
  SLUICE_DEVICE Gemm(const GemmParams& params, const ExpertTile& tile) : p_(params), tile_(tile) {}

  SLUICE_DEVICE void run() {
    const int k_tiles = ceil_div(p_.weights.columns, kRecordColumns);
    const bool is_parallel = gridDim.z > 1;
    const int first_split = blockIdx.z;
    const int end_split = is_parallel ? first_split + 1 : p_.splits;
    int k = first_split * k_tiles / p_.splits;
    start_loads(k, end_split * k_tiles / p_.splits, k_tiles);

    float4* partial = reinterpret_cast<float4*>(p_.partial_sums) +
                      static_cast<int64_t>(tile_index()) * gridDim.z * kTileVectors;
    for (int split = first_split; split < end_split; ++split) {
      clear();
#pragma unroll 1
      for (const int end = (split + 1) * k_tiles / p_.splits; k < end; ++k) multiply_stage();
      if (split > first_split) add_partial(partial);
      if (is_parallel || split + 1 < end_split) store_partial(partial + blockIdx.z * kTileVectors);
    }
    cp_async_wait<0>();
    if (is_parallel) {
      if (!arrives_last()) return;
      clear();
      for (int split = 0; split < p_.splits; ++split) add_partial(partial + split * kTileVectors);
    }
    write_results();
  }

 private:
  static constexpr int kWarps = kGemmThreads / kWarpSize;
  static constexpr int kRecords = kOutputs / kRecordRows / kWarps;  // of one warp, in one stage
  static constexpr int kTokenTiles = kTokens / 8;
  static constexpr int kStages = gemm_stages(kFormat, {kOutputs, kTokens});
  static constexpr int kStageBytes = gemm_stage_bytes(kFormat, {kOutputs, kTokens});
  static constexpr int kSlotBytes = record_slot_bytes(kFormat);
  static constexpr int kInputRowBytes = kRecordColumns * 2;
  static constexpr int kInputBytes = kTokens * kInputRowBytes;
  static constexpr int kTokensPerPass = kGemmThreads / 8;
  // The larger tiles load their last token again in place of absent ones, which costs less than a branch.
  static constexpr bool kSkipsAbsent = kTokens == kTokensPerPass;
  static constexpr int kPasses = kTokens / kTokensPerPass;
  // Dequantizing for the largest tile leaves no registers for the rows' numbers.
  static constexpr bool kSharesRows = kTokens == 128 && code_bits(kFormat) < 16;
  static constexpr int kTileVectors = kOutputs * kTokens / 4;

  static SLUICE_DEVICE int tile_index() { return blockIdx.y * gridDim.x + blockIdx.x; }
  static SLUICE_DEVICE int slot_offset(int record) {
    return kInputBytes + (warp_index() * kRecords + record) * kSlotBytes;
  }

  SLUICE_DEVICE int& input_row(int pass) {
    __shared__ __align__(16) int of_threads[kTokensPerPass][kPasses];
    return kSharesRows ? of_threads[threadIdx.x / 8][pass] : input_rows_[pass];
  }

  SLUICE_DEVICE int output_row(int token) const {
    return p_.assignments != nullptr ? p_.assignments[tile_.first + token] : tile_.first + token;
  }

  SLUICE_DEVICE void start_loads(int first_k, int end_k, int k_tiles) {
    const int bands = p_.weights.rows / kRecordRows;
#pragma unroll
    for (int i = 0; i < kRecords; ++i) {
      // A warp past the last row reads that row again, and its results are dropped.
      const int band = min((blockIdx.y * kWarps + warp_index()) * kRecords + i, bands - 1);
      const int64_t record = static_cast<int64_t>(tile_.expert * bands + band) * k_tiles + first_k;
      weights_[i] = p_.weights.records + record * p_.weights.layout.bytes + lane_index() * 16;
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int token = i * kTokensPerPass + threadIdx.x / 8;
      if (kSharesRows && threadIdx.x % 8 != 0) continue;
      input_row(i) = kSkipsAbsent && token >= tile_.count
                         ? -1
                         : output_row(min(token, tile_.count - 1)) / p_.assignments_per_input;
    }
    if (kSharesRows) __syncwarp();
    input_byte_ = first_k * kInputRowBytes + threadIdx.x % 8 * 16;
    loads_left_ = end_k - first_k;
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) load_stage(stage * kStageBytes);
    stage_ = 0;
  }

  // Whatever the columns of absent tokens hold reaches no other token's sums.
  template <typename Copy>
  SLUICE_DEVICE void load_inputs(uint32_t stage, const char* input, Copy copy) {
    const uint32_t target = stage + swizzled<kInputRowBytes>(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (!kSkipsAbsent || input_row(i) >= 0)
        copy(target + i * kTokensPerPass * kInputRowBytes,
             input + static_cast<int64_t>(input_row(i)) * p_.input.stride);
    }
  }

  SLUICE_DEVICE void load_stage(int stage) {
    if (loads_left_-- > 0) {
      const uint32_t base = shared_address(dynamic_shared) + stage;
#pragma unroll
      for (int i = 0; i < kRecords; ++i) {
#pragma unroll
        for (int at = 0; at < kSlotBytes; at += kWarpSize * 16) {
          if (at + kWarpSize * 16 <= code_bytes(kFormat) || at + lane_index() * 16 < p_.weights.layout.bytes)
            cp_async(base + slot_offset(i) + at + lane_index() * 16, weights_[i] + at);
        }
        weights_[i] += p_.weights.layout.bytes;
      }
      // A copy whose size is not a constant takes many instructions, and only a row's last record can need
      // one.
      const char* input = p_.input.data + tile_.expert * p_.group_input_bytes + input_byte_;
      if ((input_byte_ | (kInputRowBytes - 1)) < 2 * p_.weights.columns) {
        load_inputs(base, input, [](uint32_t target, const char* source) { cp_async(target, source); });
      } else {
        const int bytes = min(max(2 * p_.weights.columns - input_byte_, 0), 16);
        load_inputs(base, input,
                    [&](uint32_t target, const char* source) { cp_async(target, source, bytes); });
      }
      input_byte_ += kInputRowBytes;
    }
    cp_async_commit();
  }

  SLUICE_DEVICE void multiply_stage() {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    load_stage(stage_ == 0 ? (kStages - 1) * kStageBytes : stage_ - kStageBytes);

    const int lane = lane_index();
    Reader readers[kRecords];
#pragma unroll
    for (int i = 0; i < kRecords; ++i) readers[i] = Reader(dynamic_shared + stage_ + slot_offset(i), lane);
#pragma unroll
    for (int step = 0; step < kRecordSteps; ++step) {
      uint4 weights[kRecords];
#pragma unroll
      for (int i = 0; i < kRecords; ++i) weights[i] = readers[i].fragment(step, p_.weights.layout);
      const uint32_t inputs = shared_address(dynamic_shared) + stage_ +
                              swizzled<kInputRowBytes>(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
#pragma unroll
      for (int n = 0; n < kTokenTiles; n += 2) {
        const uint4 tokens = ldmatrix(inputs + n * 8 * kInputRowBytes);
#pragma unroll
        for (int i = 0; i < kRecords; ++i) {
          mma<Reader::kType>(sums_[i][n], weights[i], tokens.x, tokens.y);
          mma<Reader::kType>(sums_[i][n + 1], weights[i], tokens.z, tokens.w);
        }
      }
    }
    stage_ = stage_ == (kStages - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
  }

  // Calls visit(sum, record, token) for each accumulator. It holds `token` and the next.
  template <typename Visit>
  SLUICE_DEVICE void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRecords; ++i) {
#pragma unroll
      for (int n = 0; n < kTokenTiles; ++n) visit(sums_[i][n], i, n * 8 + lane_index() % 4 * 2);
    }
  }

  static SLUICE_DEVICE int partial_index(int record, int token) {
    return ((warp_index() * kRecords + record) * kTokens + token) * 4 + lane_index() / 4;
  }

  SLUICE_DEVICE void clear() {
    for_each_sum([](float4& sum, int, int) { sum = {}; });
  }

  SLUICE_DEVICE void store_partial(float4* partial) {
    for_each_sum([&](float4& sum, int record, int token) {
      if (token < tile_.count) __stcg(partial + partial_index(record, token), sum);
    });
  }

  SLUICE_DEVICE void add_partial(const float4* partial) {
    for_each_sum([&](float4& sum, int record, int token) {
      const float4 other = token < tile_.count ? __ldcg(partial + partial_index(record, token)) : float4{};
      sum = each([](float a, float b) { return a + b; }, sum, other);
    });
  }

  // Whichever of a tile's blocks ends last adds up all their sums.
  SLUICE_DEVICE bool arrives_last() const {
    __shared__ unsigned earlier;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) earlier = atomicInc(p_.arrivals + tile_index(), gridDim.z - 1);
    __syncthreads();
    __threadfence();
    return earlier == gridDim.z - 1;
  }

  SLUICE_DEVICE void write_results() {
    constexpr int kStride = gemm_result_stride({kOutputs, kTokens});
    auto* results = reinterpret_cast<float*>(dynamic_shared);
    __syncthreads();
    for_each_sum([&](float4& sum, int record, int token) {
      float* at =
          results + token * kStride + (warp_index() * kRecords + record) * kRecordRows + lane_index() / 4;
      at[0] = sum.x, at[kStride] = sum.y, at[8] = sum.z, at[kStride + 8] = sum.w;
    });
    __syncthreads();

    // Each thread keeps to eight of the weight's rows.
    constexpr int kThreadsPerToken = kOutputs / 8;
    const int own = threadIdx.x % kThreadsPerToken * 8;
    const int row = blockIdx.y * kOutputs + own;
    if (row >= p_.weights.rows) return;
    const auto* scales =
        reinterpret_cast<const float4*>(p_.weights.row_scales + tile_.expert * p_.weights.rows + row);
    const auto* bias =
        reinterpret_cast<const float4*>(p_.weights.bias + tile_.expert * p_.weights.rows + row);
    const float4 scale_low = scales[0], scale_high = scales[1], bias_low = bias[0], bias_high = bias[1];
    const int column = (p_.groups > 1 ? tile_.expert * p_.weights.rows : 0) + row;
#pragma unroll 1
    for (int token = threadIdx.x / kThreadsPerToken; token < tile_.count;
         token += kGemmThreads / kThreadsPerToken) {
      const int target = output_row(token);
      const int top_k = p_.assignments_per_input;
      const float weight =
          p_.input_weights.data != nullptr ? row_of(p_.input_weights, target / top_k)[target % top_k] : 1;
      const auto finished = [&](float sum, float scale, float shift) {
        return fmaf(sum * weight, scale, shift);
      };
      const auto* sums = reinterpret_cast<const float4*>(results + token * kStride + own);
      const float4 low = each(finished, sums[0], scale_low, bias_low);
      const float4 high = each(finished, sums[1], scale_high, bias_high);
      const bool is_glu = p_.epilogue == Epilogue::kGlu;
      void* output = row_of(p_.output, target);
#pragma unroll 1
      for (int half = 0; half < (is_glu ? 1 : 2); ++half) {
        float4 values = is_glu ? float4{low.x, low.z, high.x, high.z} : half == 0 ? low : high;
        const float4 ups = is_glu ? float4{low.y, low.w, high.y, high.w} : float4{1, 1, 1, 1};
        if (p_.epilogue != Epilogue::kNone)
          values = each([&](float gate, float up) { return gated(p_.gating, gate, up); }, values, ups);
        store4(output, p_.output.dtype, is_glu ? column / 8 : column / 4 + half, values);
      }
    }
  }

  const GemmParams& p_;
  const ExpertTile tile_;
  const char* weights_[kRecords];
  int input_rows_[kPasses];
  int input_byte_;
  int loads_left_;
  int stage_;  // the offset of the one to multiply next
  float4 sums_[kRecords][kTokenTiles];
};

template <int kOutputs, int kTokens>
SLUICE_DEVICE void gemm(const GemmParams& params) {
  const int group_tiles = gridDim.x / params.groups;
  const int group = blockIdx.x / group_tiles;
  const int first = blockIdx.x % group_tiles * kTokens;
  const ExpertTile tile = params.expert_tiles != nullptr
                              ? params.expert_tiles[blockIdx.x]
                              : ExpertTile{group, first, min(kTokens, params.rows.size() - first)};
  if (tile.count > 0) Gemm<kOutputs, kTokens>(params, tile).run();
}

}  // namespace

#define SLUICE_JOIN(prefix, name, tokens) prefix##name##_##tokens
#define SLUICE_GEMM(name, index, width)                                            \
  static_assert(kGemmTiles[index].tokens == width);                                \
  extern "C" __global__ void __launch_bounds__(kGemmThreads)                       \
      SLUICE_JOIN(gemm_, name, width)(const __grid_constant__ GemmParams params) { \
    gemm<kGemmTiles[index].outputs, width>(params);                                \
  }

#define SLUICE_GEMMS(name) SLUICE_GEMM(name, 0, 16) SLUICE_GEMM(name, 1, 64) SLUICE_GEMM(name, 2, 128)
SLUICE_GEMMS(SLUICE_FORMAT_NAME)

}  // namespace sluice::cuda
