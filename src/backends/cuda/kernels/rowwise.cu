// Runs a list of row-wise ops on each row: residual adds, norms, RoPE, activations, KV writes and the rest.
#include "backends/cuda/kernels/router.cuh"

namespace sluice::cuda {
namespace {

// Rounds to nearest even and saturates, as graph/numbers.h does.
SLUICE_DEVICE uint32_t to_e4m3(float value) {
  constexpr uint32_t kRebias = 120U << 23;
  const uint32_t sign = __float_as_uint(value) >> 31 << 7;
  const uint32_t magnitude = __float_as_uint(fminf(fabsf(value), 448));
  if (magnitude < kRebias + (1U << 23))
    return sign | (__float_as_uint(__uint_as_float(magnitude) + 0x1p14F) & 0xFF);
  return sign | (magnitude - kRebias + (1U << 19) - 1 + (magnitude >> 20 & 1)) >> 20;
}

// Column i alone, or columns 4i to 4i + 3 where an op's sizes are multiples of 4.
SLUICE_DEVICE float total_of(float x) { return x; }
SLUICE_DEVICE float total_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }

template <typename Function, typename... Rest>
SLUICE_DEVICE float apply(Function function, float first, Rest... rest) {
  return function(first, rest...);
}

template <typename Function, typename... Rest>
SLUICE_DEVICE float4 apply(Function function, float4 first, Rest... rest) {
  return each(function, first, rest...);
}

template <typename Vector>
SLUICE_DEVICE Vector load(const float* values, int index) {
  return reinterpret_cast<const Vector*>(values)[index];
}

template <typename Vector>
SLUICE_DEVICE Vector load_or(const float* values, int index, float absent) {
  return values != nullptr ? load<Vector>(values, index) : apply([&](float) { return absent; }, Vector{});
}

class RowWorker {
 public:
  SLUICE_DEVICE RowWorker(const RowOp& op, const Row& row, float* scratch)
      : op_(op),
        row_(row),
        scratch_(scratch),
        x_(address(op.inputs[0], op.kind == RowOp::Kind::kGather ? row.token_row : blockIdx.x)),
        y_(address(op.inputs[1], blockIdx.x)),
        out_(address(op.output, blockIdx.x)) {}

  SLUICE_DEVICE void run() const {
    using enum RowOp::Kind;
    if (RowOp::is_elementwise(op_.kind)) {
      for (int i = blockIdx.y * blockDim.x + threadIdx.x; 4 * i < op_.width; i += gridDim.y * blockDim.x)
        put(i, elementwise(i));
    } else if (op_.kind == kNorm) {
      op_.norm.run % 4 == 0 ? norm<float4>() : norm<float>();
    } else if (op_.kind == kRope) {
      const RowOp::Rope& op = op_.rope;
      (op.head_dim | op.pairs | op.pair_distance | op.first) % 4 == 0 && !op.interleaved ? rope<float4>()
                                                                                         : rope<float>();
    } else if (op_.kind == kKvWrite) {
      kv_write();
    } else if (op_.kind == kRouter) {
      if (warp_index() == 0) route(op_.router, op_.width / 2, x_, y_, out_, scratch_);
    } else if (op_.kind == kSinkhorn) {
      sinkhorn();
    } else if (op_.kind == kLora) {
      lora();
    } else if (op_.kind == kPlace) {
      const RowOp::Place& op = op_.place;
      for (int i = threadIdx.x; i < op.input_width; i += blockDim.x)
        put(op.first + i / op.run * op.stride + i % op.run, x_[i]);
    } else {
      for (int i = threadIdx.x; i < op_.width; i += blockDim.x) put(i, column(i));
    }
  }

 private:
  static SLUICE_DEVICE float* address(const Operand& operand, int row) {
    return operand.rows.data != nullptr ? row_of(operand.rows, row)
                                        : reinterpret_cast<float*>(dynamic_shared + operand.shared_offset);
  }

  SLUICE_DEVICE void put(int index, float value) const { store(out_, op_.output.rows.dtype, index, value); }
  SLUICE_DEVICE void put(int index, float4 value) const { store4(out_, op_.output.rows.dtype, index, value); }

  SLUICE_DEVICE float4 sum_ranks(int i) const {
    const RowOp::SumRanks& op = op_.sum_ranks;
    const auto term = [&](int rank) {
      const char* row = reinterpret_cast<const char*>(x_) + rank * op.stride;
      if (op_.inputs[0].rows.dtype == Dtype::kF32) return reinterpret_cast<const float4*>(row)[i];
      const uint2 pairs = reinterpret_cast<const uint2*>(row)[i];
      return float4{bf16_to_float(pairs.x), bf16_to_float(pairs.x >> 16), bf16_to_float(pairs.y),
                    bf16_to_float(pairs.y >> 16)};
    };
    float4 sum = term(0);
    for (int rank = 1; rank < op.terms; ++rank)
      sum = each([](float a, float b) { return a + b; }, sum, term(rank));
    return op.rounds ? each([](float a) { return bf16_to_float(pack_bf16(a, 0)); }, sum) : sum;
  }

  SLUICE_DEVICE float4 elementwise(int i) const {
    using enum RowOp::Kind;
    if (op_.kind == kSumRanks) return sum_ranks(i);
    const float4 x = load<float4>(x_, i);
    switch (op_.kind) {
      case kAdd:
        return each([](float a, float b) { return a + b; }, x, load<float4>(y_, i));
      case kAffine:
        return each([&](float a, float weight, float bias) { return fmaf(a, weight, bias); }, x,
                    load_or<float4>(op_.affine.weight, i, op_.affine.factor),
                    load_or<float4>(op_.affine.bias, i, 0));
      case kPositionScale: {
        const RowOp::PositionScale& op = op_.position_scale;
        const float factor = fmaf(op.beta, logf(1 + (row_.position + op.offset) / op.period), 1);
        return each([&](float a) { return a * factor; }, x);
      }
      case kClamp:
        return each([&](float a) { return clamp(a, op_.clamp.low, op_.clamp.high); }, x);
      case kActivate:
      case kGlu:
        return each([&](float gate, float up) { return gated(op_.glu.gating, gate, up); }, x,
                    load_or<float4>(op_.kind == kGlu ? y_ : nullptr, i, 1));
      case kKeepTokens:
        return row_.token >= op_.keep_tokens.first && row_.token < op_.keep_tokens.end ? x : float4{};
      case kCombineExperts: {
        const RowOp::CombineExperts& op = op_.combine;
        float4 sum{};
        for (int rank = 0; rank < op.top_k; ++rank) {
          if (static_cast<unsigned>(static_cast<int>(y_[rank])) >= op.experts) continue;
          const float weight = op.weighted ? y_[op.top_k + rank] : 1;
          sum = each([&](float total, float a) { return fmaf(weight, a, total); }, sum,
                     load<float4>(x_ + rank * op.expert_stride, i));
        }
        return sum;
      }
      default:
        return x;
    }
  }

  SLUICE_DEVICE float column(int i) const {
    using enum RowOp::Kind;
    switch (op_.kind) {
      case kGluByRuns:
        return gated(op_.glu.gating, x_[i / op_.glu.run], y_[i]);
      case kColumns:
        return op_.columns.indices[i] < 0 ? 0 : x_[op_.columns.indices[i]];
      case kMix: {
        const RowOp::Mix& op = op_.mix;
        const int result = i / op.run;
        float sum = 0;
        for (int term = 0; term < op.count; ++term) {
          sum = fmaf(op.weighted ? y_[term * (op_.width / op.run) + result] : 1,
                     x_[(result * op.result_step + term) * op.run + i % op.run], sum);
        }
        return sum;
      }
      case kCosSin:
        return cos_sin(i);
      default:
        return row_.embedding < 0
                   ? x_[i]
                   : StepList<float>{op_.embedding.values}[row_.embedding + op_.embedding.first + i];
    }
  }

  // The angle is rounded to f32, as transformers does, and then reduced in f64: it may be a million turns.
  SLUICE_DEVICE float cos_sin(int i) const {
    const RowOp::CosSin& op = op_.cos_sin;
    const int pairs = op_.width / 2;
    const int position = op.axes != nullptr ? row_.mrope_positions[op.axes[i % pairs]] : row_.position;
    const float angle = static_cast<float>(position + op.position_offset) * op.frequencies[i % pairs];
    const double turns = angle * 0.15915494309189535;
    const auto half_turns = static_cast<float>(2 * (turns - rint(turns)));
    return op.scale * (i < pairs ? cospif(half_turns) : sinpif(half_turns));
  }

  // A run that is the whole row takes the block, and any other a warp.
  template <typename Vector>
  SLUICE_DEVICE void norm() const {
    const RowOp::Norm& op = op_.norm;
    constexpr int kColumns = sizeof(Vector) / sizeof(float);
    const bool is_whole = op.run == op_.width;
    const int length = op.run / kColumns;
    const int own = is_whole ? threadIdx.x : lane_index();
    const int step = is_whole ? blockDim.x : kWarpSize;
    for (int start = is_whole ? 0 : warp_index() * length; start * kColumns < op_.width;
         start += blockDim.x / kWarpSize * length) {
      const auto mean_of = [&](auto term) {
        float sum = 0;
        for (int i = own; i < length; i += step) sum += total_of(apply(term, load<Vector>(x_, start + i)));
        return (is_whole ? block_sum(sum) : warp_sum(sum)) / op.run;
      };
      const float mean = op.centre ? mean_of([](float x) { return x; }) : 0;
      const float factor = 1 / sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + op.epsilon);
      for (int i = own; i < length; i += step) {
        put(start + i,
            apply([&](float x, float weight, float bias) { return fmaf((x - mean) * factor, weight, bias); },
                  load<Vector>(x_, start + i), load_or<Vector>(op.weight, i, 1),
                  load_or<Vector>(op.bias, i, 0)));
      }
    }
  }

  template <typename Vector>
  SLUICE_DEVICE void rope() const {
    const RowOp::Rope& op = op_.rope;
    constexpr int kColumns = sizeof(Vector) / sizeof(float);
    for (int i = threadIdx.x; i * kColumns < op_.width; i += blockDim.x) {
      const int at = i * kColumns % op.head_dim - op.first;
      const bool is_second = op.interleaved ? at % 2 != 0 : at >= op.pair_distance;
      const int pair = op.interleaved ? at / 2 : is_second ? at - op.pair_distance : at;
      Vector value = load<Vector>(x_, i);
      if (at >= 0 && pair < op.pairs) {
        const int distance = op.interleaved ? 1 : op.pair_distance / kColumns;
        value = apply([&](float own, float other, float cos,
                          float sin) { return fmaf(own, cos, is_second ? other * sin : -other * sin); },
                      value, load<Vector>(x_, is_second ? i - distance : i + distance),
                      load<Vector>(y_, pair / kColumns), load<Vector>(y_ + op.pairs, pair / kColumns));
      }
      put(i, value);
    }
  }

  SLUICE_DEVICE void kv_write() const {
    const RowOp::KvWrite& op = op_.kv_write;
    if ((row_.position + 1) % op.compress_ratio != 0) return;
    char* slot = op.data + StepList<int>{op.pages}[blockIdx.x] * op.page_bytes +
                 row_.position % kPageTokens / op.compress_ratio * op.row_bytes;
    const int quads = op.row_bytes / (op.fp8 ? 4 : 8);
    for (int i = threadIdx.x; i < op_.width / op.dim * quads; i += blockDim.x) {
      const int head = i / quads, first = i % quads * 4;
      const float* source = x_ + head * op.dim + first;
      const auto at = [&](int offset) { return first + offset < op.dim ? source[offset] : 0; };
      const float4 v =
          op.dim % 4 == 0 && first < op.dim ? load<float4>(source, 0) : float4{at(0), at(1), at(2), at(3)};
      char* target = slot + head * op.head_bytes;
      if (op.fp8) {
        reinterpret_cast<uint32_t*>(target)[i % quads] =
            to_e4m3(v.x) | to_e4m3(v.y) << 8 | to_e4m3(v.z) << 16 | to_e4m3(v.w) << 24;
      } else {
        store4(target, Dtype::kF16, i % quads, v);
      }
    }
  }

  // The matrix alternates between the two halves of the scratch space.
  SLUICE_DEVICE void sinkhorn() const {
    const RowOp::Sinkhorn& op = op_.sinkhorn;
    const auto matrix = [&](int turn) { return scratch_ + turn % 2 * op_.width; };
    for (int i = threadIdx.x; i < op_.width; i += blockDim.x) {
      float total = 0;
      for (int j = 0; j < op.size; ++j) total += expf(x_[i / op.size * op.size + j] - x_[i]);
      matrix(0)[i] = 1 / total + op.epsilon;
    }
    int turn = 1;
    for (; turn < 2 * op.iterations; ++turn) {
      __syncthreads();
      const float* before = matrix(turn - 1);
      for (int i = threadIdx.x; i < op_.width; i += blockDim.x) {
        float total = op.epsilon;
        for (int j = 0; j < op.size; ++j)
          total += before[turn % 2 == 1 ? j * op.size + i % op.size : i / op.size * op.size + j];
        matrix(turn)[i] = before[i] / total;
      }
    }
    for (int i = threadIdx.x; i < op_.width; i += blockDim.x) put(i, matrix(turn - 1)[i]);
  }

  SLUICE_DEVICE void lora() const {
    const RowOp::Lora& op = op_.lora;
    const LoraWeights weights = op.site < row_.lora_sites ? row_.lora[op.site] : LoraWeights{};
    for (int r = warp_index(); r < weights.rank; r += blockDim.x / kWarpSize) {
      float sum = 0;
#pragma unroll 8
      for (int i = lane_index(); i < op.input_width; i += kWarpSize)
        sum = fmaf(__ldg(weights.down + r * op.input_width + i), y_[i], sum);
      sum = warp_sum(sum);
      if (lane_index() == 0) scratch_[r] = sum;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < op_.width; i += blockDim.x) {
      float sum = 0;
#pragma unroll 8
      for (int r = 0; r < weights.rank; ++r)
        sum = fmaf(__ldg(weights.up + r * op_.width + i), scratch_[r], sum);
      put(i, x_[i] + sum);
    }
  }

  const RowOp& op_;
  const Row& row_;
  float* scratch_;
  const float* x_;
  const float* y_;
  float* out_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kMaxRowThreads, 2)
    rowwise(const __grid_constant__ RowwiseParams p) {
  __shared__ float scratch[kRowScratchFloats];
  if (blockIdx.x >= p.rows.size()) return;
  const Row& row = p.rows[blockIdx.x];
#pragma unroll 1
  for (int i = 0; i < p.count; ++i) {
    RowWorker(p.ops[i], row, scratch).run();
    __syncthreads();
  }
}

}  // namespace sluice::cuda
