// What all kernels are given. The headers of this folder are read by the host's compiler and by nvcc alike,
// and their pointers are all to device memory.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SLUICE_SHARED __host__ __device__ inline
#else
#define SLUICE_SHARED inline
#endif

namespace sluice::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kPageTokens = 32;  // sluice::kBlockTokens; "block" here means a block of threads

template <typename Integer>
SLUICE_SHARED constexpr Integer ceil_div(Integer value, int unit) {
  return (value + unit - 1) / unit;
}

template <typename Integer>
SLUICE_SHARED constexpr Integer round_up(Integer value, int unit) {
  return ceil_div(value, unit) * unit;
}

// Values are f32, and a GEMM reads one of the others.
enum class Dtype : int {
  kF32,
  kBF16,
  kF16,
  // Three bf16 for each number: its high part twice, then the rest. Against weights stored as high, rest and
  // high, the tensor cores give products of 16 bits, which is how --dtype float32 multiplies.
  kSplit,
};

SLUICE_SHARED constexpr int bytes_of(Dtype dtype) {
  return dtype == Dtype::kF32 ? 4 : dtype == Dtype::kSplit ? 6 : 2;
}

// Rows of numbers. Each starts on 16 bytes and has room for a multiple of 16 columns, which kernels may
// write.
struct Rows {
  char* data = nullptr;
  int stride = 0;  // bytes
  Dtype dtype = Dtype::kF32;
};

// A list that the host uploads for each step. Kernels take its length from device memory rather than from
// their parameters, so one CUDA graph serves all the steps that fit its grids.
struct ListHeader {
  int offset;  // of the items, in bytes from this header
  int count;
};

template <typename Item>
struct StepList {
  const ListHeader* header = nullptr;

  SLUICE_SHARED int size() const { return header->count; }
  SLUICE_SHARED const Item* data() const {
    return reinterpret_cast<const Item*>(reinterpret_cast<const char*>(header) + header->offset);
  }
  SLUICE_SHARED const Item& operator[](int index) const { return data()[index]; }
};

// One site of a LoRA adapter.
struct LoraWeights {
  const float* down = nullptr;  // [rank, inputs]
  const float* up = nullptr;    // [rank, outputs]
  int rank = 0;
};

struct Row {
  int token = 0;  // or ~i for that of SampleResult i, until the kernel copy_sampled_tokens has run
  int position = 0;
  int token_row = 0;  // its index among the step's tokens
  int mrope_positions[3] = {};
  int embedding = -1;  // where its input embedding starts in the step's list, if it has one
  int lora_sites = 0;
  const LoraWeights* lora = nullptr;
};

// These follow graph/ops.h, which nvcc is spared.
enum class ActivationKind : int {
  kIdentity,
  kSilu,
  kGeluTanh,
  kGeluErf,
  kRelu,
  kRelu2,
  kSigmoid,
  kTanh,
  kSoftplus,
  kSignedSqrt,
  kGptOss,  // x * sigmoid(1.702 * x)
};

// min(activation(min(gate, gate_limit)), result_limit) * (clamp(up, -up_limit, up_limit) + up_offset)
struct GatingParams {
  ActivationKind activation;
  float gate_limit;
  float result_limit;
  float up_limit;
  float up_offset;
};

}  // namespace sluice::cuda
