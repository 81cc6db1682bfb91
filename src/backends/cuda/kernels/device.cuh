// The instructions and small functions that the kernels share.
#pragma once

#include "backends/cuda/kernels/step.h"

#define SLUICE_DEVICE __device__ __forceinline__

namespace sluice::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr float kLog2E = 1.4426950408889634F;

extern __shared__ __align__(128) char dynamic_shared[];

SLUICE_DEVICE float infinity() { return __int_as_float(0x7F800000); }
SLUICE_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
SLUICE_DEVICE int warp_index() { return threadIdx.x / kWarpSize; }

SLUICE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Writes 16 bytes of shared memory: `bytes` from `source`, and then zeros.
SLUICE_DEVICE void cp_async(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

SLUICE_DEVICE void cp_async(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

SLUICE_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
SLUICE_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The byte offset of a 16-byte chunk in a tile whose rows are multiples of 128 bytes. The swizzle puts the
// same chunk of 8 consecutive rows in different banks.
template <int kRowBytes>
SLUICE_DEVICE uint32_t swizzled(int row, int chunk) {
  static_assert(kRowBytes % 128 == 0);
  return row * kRowBytes + ((chunk ^ (row & 7)) << 4);
}

SLUICE_DEVICE uint4 ldmatrix(uint32_t address) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(address)
               : "memory");
  return r;
}

SLUICE_DEVICE uint4 ldmatrix_transposed(uint32_t address) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(address)
               : "memory");
  return r;
}

// c[16, 8] += a[16, 16] b[16, 8]. Lane 4g + t holds columns 2t and 2t + 1 of c's rows g (x, y) and g + 8 (z,
// w).
template <Dtype kType>
SLUICE_DEVICE void mma(float4& c, const uint4& a, uint32_t b0, uint32_t b1) {
  if constexpr (kType == Dtype::kF16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
}

SLUICE_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

SLUICE_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

SLUICE_DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two neighbouring results of `mma`, as the `a` of another.
SLUICE_DEVICE uint4 as_f16_operand(const float4& left, const float4& right) {
  return {pack_f16(left.x, left.y), pack_f16(left.z, left.w), pack_f16(right.x, right.y),
          pack_f16(right.z, right.w)};
}

// NaN stays NaN, so that damaged weights are reported rather than sampled from.
SLUICE_DEVICE float saturate_f16(float value) {
  return fabsf(value) > 65504.0F ? copysignf(65504.0F, value) : value;
}

SLUICE_DEVICE uint32_t pack_f16_saturated(float low, float high) {
  return pack_f16(saturate_f16(low), saturate_f16(high));
}

SLUICE_DEVICE float bf16_to_float(uint32_t bits) { return __uint_as_float(bits << 16); }

SLUICE_DEVICE float f16_to_float(uint32_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
}

SLUICE_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

SLUICE_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Both err by about 2e-7.
SLUICE_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }
SLUICE_DEVICE float fast_tanh(float x) { return fmaf(2, sigmoid(2 * x), -1); }

SLUICE_DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

SLUICE_DEVICE float activate(ActivationKind kind, float x) {
  switch (kind) {
    case ActivationKind::kSilu:
      return x * sigmoid(x);
    case ActivationKind::kGeluTanh:
      return x * sigmoid(1.5957691216057308F * fmaf(0.044715F * x * x, x, x));
    case ActivationKind::kGeluErf:
      return 0.5F * x * (1 + erff(0.7071067811865476F * x));
    case ActivationKind::kRelu:
      return x < 0 ? 0 : x;
    case ActivationKind::kRelu2:
      return x < 0 ? 0 : x * x;
    case ActivationKind::kSigmoid:
      return sigmoid(x);
    case ActivationKind::kTanh:
      return tanhf(x);
    case ActivationKind::kSoftplus:
      return softplus(x);
    case ActivationKind::kSignedSqrt:
      return x == 0 ? 0 : copysignf(sqrtf(fabsf(x) < 1e-6F ? 1e-6F : fabsf(x)), x);
    case ActivationKind::kGptOss:
      return x * sigmoid(1.702F * x);
    default:
      return x;
  }
}

SLUICE_DEVICE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

SLUICE_DEVICE float gated(const GatingParams& gating, float gate, float up) {
  const float activated = activate(gating.activation, gate > gating.gate_limit ? gating.gate_limit : gate);
  return (activated > gating.result_limit ? gating.result_limit : activated) *
         (clamp(up, -gating.up_limit, gating.up_limit) + gating.up_offset);
}

// Over each aligned run of `kLanes` lanes. All of them get the same bits.
template <int kLanes = kWarpSize, typename Number, typename Combine>
SLUICE_DEVICE Number warp_reduce(Number value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

template <int kLanes = kWarpSize, typename Number>
SLUICE_DEVICE Number warp_sum(Number value) {
  return warp_reduce<kLanes>(value, [](Number a, Number b) { return a + b; });
}

template <int kLanes = kWarpSize, typename Number>
SLUICE_DEVICE Number warp_max(Number value) {
  return warp_reduce<kLanes>(value, [](Number a, Number b) { return max(a, b); });
}

// Over the whole block, in an order that only the block's size decides. It is a barrier too.
template <typename Number, typename Combine>
SLUICE_DEVICE Number block_reduce(Number value, Number identity, Combine combine) {
  __shared__ Number of_warps[kWarpSize];
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  return warp_reduce(lane_index() < blockDim.x / kWarpSize ? of_warps[lane_index()] : identity, combine);
}

template <typename Number>
SLUICE_DEVICE Number block_sum(Number value) {
  return block_reduce(value, Number{0}, [](Number a, Number b) { return a + b; });
}

// Orders as the float does, with the two zeros equal.
SLUICE_DEVICE uint32_t sort_key(float value) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0.0F : value);
  return bits ^ (bits >> 31 != 0 ? 0xFFFFFFFF : 0x80000000);
}

// Larger for a larger value, and among equal values for a lower index.
SLUICE_DEVICE uint64_t ranked(float value, int index) {
  return static_cast<uint64_t>(sort_key(value)) << 32 | ~static_cast<uint32_t>(index);
}

SLUICE_DEVICE int index_of_ranked(uint64_t key) { return ~static_cast<uint32_t>(key); }

template <typename Element = float>
SLUICE_DEVICE Element* row_of(const Rows& rows, int row) {
  return reinterpret_cast<Element*>(rows.data + static_cast<int64_t>(row) * rows.stride);
}

// Columns `first` to `first` + 3 of a row of `width` floats, with zeros past its end.
SLUICE_DEVICE float4 load_quad(const float* row, int first, int width) {
  if (first >= width) return {};
  if (width % 4 == 0 && reinterpret_cast<uintptr_t>(row) % 16 == 0)
    return *reinterpret_cast<const float4*>(row + first);
  const auto at = [&](int i) { return first + i < width ? row[first + i] : 0; };
  return {at(0), at(1), at(2), at(3)};
}

// The high part in the low half, and the rest in the high half.
SLUICE_DEVICE uint32_t split_bf16(float value) {
  return pack_bf16(value, value - bf16_to_float(pack_bf16(value, 0)));
}

SLUICE_DEVICE void store(void* row, Dtype dtype, int column, float value) {
  auto* halves = static_cast<uint16_t*>(row);
  if (dtype == Dtype::kF32) {
    static_cast<float*>(row)[column] = value;
  } else if (dtype == Dtype::kSplit) {
    const uint32_t parts = split_bf16(value);
    halves[3 * column] = halves[3 * column + 1] = parts;
    halves[3 * column + 2] = parts >> 16;
  } else {
    halves[column] = dtype == Dtype::kBF16 ? pack_bf16(value, 0) : pack_f16_saturated(value, 0);
  }
}

// Columns 4 * `quad` to 4 * `quad` + 3.
SLUICE_DEVICE void store4(void* row, Dtype dtype, int quad, float4 v) {
  auto* quads = static_cast<uint2*>(row);
  if (dtype == Dtype::kF32) {
    static_cast<float4*>(row)[quad] = v;
  } else if (dtype == Dtype::kBF16) {
    quads[quad] = {pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)};
  } else if (dtype == Dtype::kF16) {
    quads[quad] = {pack_f16_saturated(v.x, v.y), pack_f16_saturated(v.z, v.w)};
  } else {
    const uint32_t x = split_bf16(v.x), y = split_bf16(v.y), z = split_bf16(v.z), w = split_bf16(v.w);
    quads[3 * quad] = {__byte_perm(x, x, 0x1010), __byte_perm(x, y, 0x5432)};
    quads[3 * quad + 1] = {y, __byte_perm(z, z, 0x1010)};
    quads[3 * quad + 2] = {__byte_perm(z, w, 0x5432), w};
  }
}

template <typename Function, typename... Vectors>
SLUICE_DEVICE float4 each(Function function, const Vectors&... vectors) {
  return {function(vectors.x...), function(vectors.y...), function(vectors.z...), function(vectors.w...)};
}

}  // namespace sluice::cuda
