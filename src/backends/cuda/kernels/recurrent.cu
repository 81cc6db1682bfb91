// The causal convolution, Gated DeltaNet and Mamba-2's selective scan.
#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/recurrent.h"

namespace sluice::cuda {
namespace {

// Token by token, in f32, for what gated_delta.cu does not take. The state stays in registers for a whole
// prefill chunk, and tokens are prepared in shared memory many at a time.
template <int kKeyDim>
class Scan {
 public:
  SLUICE_DEVICE Scan(const ScanParams& p, const Sequence& sequence) : p_(p), sequence_(sequence) {}

  SLUICE_DEVICE void run() {
    __shared__ Token tokens[kTokens];
    const int column = blockIdx.x * kScanColumns + threadIdx.x / kScanLanes;
    const int vectors = ceil_div(p_.key_dim, 4);
    const bool is_live = column < p_.value_dim;
    auto* stored =
        reinterpret_cast<float4*>(p_.state.of(sequence_)) + (head() * p_.value_dim + column) * vectors;
#pragma unroll
    for (int j = 0; j < kVectors; ++j)
      state_[j] = is_live && sequence_.position > 0 && vector(j) < vectors ? stored[vector(j)] : float4{};

    const int confirmed = sequence_.confirmed_rows();
    for (int first = 0, count = 0; first < sequence_.rows; first += count) {
      count = min(kTokens, (first < confirmed ? confirmed : sequence_.rows) - first);
      __syncthreads();
      for (int i = threadIdx.x / kScanLanes; i < round_up(count, kWarpSize / kScanLanes); i += kScanColumns)
        prepare(sequence_.first_row + first + min(i, count - 1), tokens[i]);
      __syncthreads();
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        const float result = step(tokens[i]);
        if (is_live && threadIdx.x % kScanLanes == 0)
          row_of(p_.output, sequence_.first_row + first + i)[head() * p_.value_dim + column] = result;
      }
      if (first + count != confirmed) continue;
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (is_live && vector(j) < vectors) stored[vector(j)] = state_[j];
      }
    }
  }

 private:
  static constexpr int kVectors = kKeyDim / 4 / kScanLanes;
  static constexpr int kTokens = kScanColumns;

  struct Token {
    float4 query[kKeyDim / 4];
    float4 key[kKeyDim / 4];
    float4 decay[kKeyDim / 4];
    float values[kScanColumns];
    float beta;
  };

  static SLUICE_DEVICE int head() { return blockIdx.y; }
  static SLUICE_DEVICE int vector(int j) { return j * kScanLanes + threadIdx.x % kScanLanes; }

  SLUICE_DEVICE float4 load(const float* source, int j) const {
    return load_quad(source, 4 * vector(j), p_.key_dim);
  }

  static SLUICE_DEVICE float dot(const float4 (&a)[kVectors], const float4 (&b)[kVectors]) {
    float4 sums{};
#pragma unroll
    for (int j = 0; j < kVectors; ++j)
      sums = each([](float x, float y, float sum) { return fmaf(x, y, sum); }, a[j], b[j], sums);
    return warp_sum<kScanLanes>((sums.x + sums.y) + (sums.z + sums.w));
  }

  SLUICE_DEVICE void prepare_vector(const float* source, float factor, float4* target) const {
    float4 values[kVectors];
#pragma unroll
    for (int j = 0; j < kVectors; ++j) values[j] = load(source, j);
    factor = p_.kind == ScanParams::Kind::kSelectiveScan ? 1 : factor / sqrtf(dot(values, values) + 1e-6F);
#pragma unroll
    for (int j = 0; j < kVectors; ++j)
      target[vector(j)] = each([&](float x) { return x * factor; }, values[j]);
  }

  // Eight lanes prepare a token.
  SLUICE_DEVICE void prepare(int row, Token& token) const {
    using enum ScanParams::Kind;
    const float* input = row_of(p_.input, row);
    const int key_column = head() / p_.heads_per_key * p_.key_dim;
    prepare_vector(input + p_.queries_at + key_column, 1 / sqrtf(p_.key_dim), token.query);
    prepare_vector(input + p_.keys_at + key_column, 1, token.key);
    const int own = threadIdx.x % kScanLanes;
    const int column = min(static_cast<int>(blockIdx.x) * kScanColumns + own, p_.value_dim - 1);
    token.values[own] = input[p_.values_at + head() * p_.value_dim + column];

    const float* steps = row_of(p_.time_steps, row);
    const float rate = p_.decay_rate[head()];
    float time_step = 0;
    if (p_.kind == kChannelDelta) {
#pragma unroll 1
      for (int j = 0; j < kVectors; ++j) {
        token.decay[vector(j)] =
            each([&](float a, float bias) { return expf(-rate * softplus(a + bias)); },
                 load(steps + head() * p_.key_dim, j), load(p_.dt_bias + head() * p_.key_dim, j));
      }
    } else {
      time_step = clamp(softplus(steps[head()] + p_.dt_bias[head()]), p_.dt_min, p_.dt_max);
      const float decay = expf(-rate * time_step);
#pragma unroll
      for (int j = 0; j < kVectors; ++j) token.decay[vector(j)] = {decay, decay, decay, decay};
    }
    if (own == 0) token.beta = p_.kind == kSelectiveScan ? time_step : sigmoid(row_of(p_.betas, row)[head()]);
  }

  SLUICE_DEVICE float step(const Token& token) {
    const bool is_scan = p_.kind == ScanParams::Kind::kSelectiveScan;
    float4 key[kVectors], query[kVectors];
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      key[j] = token.key[vector(j)];
      query[j] = token.query[vector(j)];
      state_[j] = each([](float s, float decay) { return s * decay; }, state_[j], token.decay[vector(j)]);
    }
    const float value = token.values[threadIdx.x / kScanLanes];
    const float change = token.beta * (is_scan ? value : value - dot(state_, key));
#pragma unroll
    for (int j = 0; j < kVectors; ++j)
      state_[j] = each([&](float s, float k) { return fmaf(change, k, s); }, state_[j], key[j]);
    const float result = dot(state_, query);
    return is_scan ? fmaf(p_.skip[head()], value, result) : result;
  }

  const ScanParams& p_;
  const Sequence sequence_;
  float4 state_[kVectors];
};

template <int kKeyDim>
SLUICE_DEVICE void scan(const ScanParams& p) {
  static_assert(kScanColumns == kScanLanes, "each of a token's lanes loads one of its values");
  if (blockIdx.z < p.sequences.size()) Scan<kKeyDim>(p, p.sequences[blockIdx.z]).run();
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kScanThreads) scan_128(const __grid_constant__ ScanParams p) {
  scan<128>(p);
}

extern "C" __global__ void __launch_bounds__(kScanThreads) scan_256(const __grid_constant__ ScanParams p) {
  scan<256>(p);
}

// Only the first share of the rows reads the state, so that share's thread can replace it.
extern "C" __global__ void __launch_bounds__(kConvThreads) causal_conv(const __grid_constant__ ConvParams p) {
  const int channel = blockIdx.x * kConvThreads + threadIdx.x;
  if (blockIdx.y >= p.sequences.size() || channel >= p.channels) return;
  const Sequence sequence = p.sequences[blockIdx.y];
  const int kept = (p.taps - 1) * p.dilation;
  float* state = p.state.of(sequence) + channel;
  const auto input = [&](int row) {
    if (row >= 0) return __ldg(row_of(p.input, sequence.first_row + row) + channel);
    return sequence.position > 0 ? state[(row + kept) * p.channels] : 0;
  };

  const int share = max(kept, ceil_div(sequence.rows, gridDim.z));
  const int end = min(sequence.rows, static_cast<int>(blockIdx.z + 1) * share);
  for (int row = blockIdx.z * share; row < end; ++row) {
    float sum = p.bias != nullptr ? __ldg(p.bias + channel) : 0;
#pragma unroll 4
    for (int tap = 0; tap < p.taps; ++tap)
      sum = fmaf(__ldg(p.weight + tap * p.channels + channel), input(row - kept + tap * p.dilation), sum);
    row_of(p.output, sequence.first_row + row)[channel] = activate(p.activation, sum);
  }
  if (blockIdx.z > 0) return;
  for (int i = 0; i < kept; ++i) state[i * p.channels] = input(sequence.confirmed_rows() - kept + i);
}

extern "C" __global__ void __launch_bounds__(kKeepThreads) keep_drafts(const __grid_constant__ KeepParams p) {
  const int column = blockIdx.x * kKeepThreads + threadIdx.x;
  if (blockIdx.y >= p.sequences.size() || column >= p.widths[blockIdx.z]) return;
  const Sequence sequence = p.sequences[blockIdx.y];
  for (int row = 0; row < sequence.draft_rows; ++row) {
    row_of(p.kept[blockIdx.z], sequence.kept_row + row)[column] =
        row_of(p.inputs[blockIdx.z], sequence.first_row + sequence.confirmed_rows() + row)[column];
  }
}

}  // namespace sluice::cuda
