// Gated DeltaNet in its chunked form (Yang et al., "Gated Delta Networks", 2024), on the tensor cores.
//
// Chunks start at multiples of kDeltaChunk positions, however a prompt is divided among steps. A step that
// starts inside a chunk computes it again from its start, from inputs that the state keeps, and no token's
// result depends on later ones. So prefill and decode give the same bits.
//
// With G the sums of a chunk's log decays, D[t, s] = exp(G[t] - G[s]), and S the state at its start:
//
//   T = inverse(I + below the diagonal(beta K K^T * D))      U = T beta (V - exp(G) K S^T)
//   O = exp(G) Q S^T + on and below(Q K^T * D) U             S = exp(G[last]) S + U^T (D[last] K)
#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/recurrent.h"

namespace sluice::cuda {
namespace {

constexpr int kChunks = 4;  // that are prepared at once
constexpr int kRowBytes = 2 * kDeltaMaxDim;
constexpr int kSteps = kDeltaMaxDim / 16;
constexpr int kTokenLanes = 8;  // that load one token
// It leaves nothing of the state, and a lower one would cost the differences of G their precision.
constexpr float kLeastLogDecay = -30;

struct Gates {
  float log_decay;
  float beta;
};

struct alignas(128) Chunk {
  char keys[kDeltaChunk * kRowBytes];  // swizzled f16, as are the queries
  char queries[kDeltaChunk * kRowBytes];
  // T and the masked Q K^T, as each lane's `b` for tokens 0 to 7 (x, y) and 8 to 15 (z, w).
  uint4 inverse[kWarpSize];
  uint4 scores[kWarpSize];
  float matrix[kDeltaChunk][kDeltaChunk + 8];  // padded, so that the lanes' pairs lie in different banks
  Gates gates[kDeltaChunk];
  float log_sums[kDeltaChunk];
};

// A lane's part of a [16, 16] result: rows g (x, y) and g + 8 (z, w), and in half h columns 8h + 2t and the
// next.
using Tile = float4[2];

SLUICE_DEVICE int own_row() { return lane_index() / 4; }
SLUICE_DEVICE int own_column(int half) { return 8 * half + lane_index() % 4 * 2; }

// Calls visit(element, row, column).
template <typename Visit>
SLUICE_DEVICE void for_each_element(Tile& tile, Visit visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    visit(tile[half].x, own_row(), own_column(half));
    visit(tile[half].y, own_row(), own_column(half) + 1);
    visit(tile[half].z, own_row() + 8, own_column(half));
    visit(tile[half].w, own_row() + 8, own_column(half) + 1);
  }
}

SLUICE_DEVICE uint4 as_transposed_operand(const Tile& tile) {
  const uint4 a = as_f16_operand(tile[0], tile[1]);
  return {a.x, a.z, a.y, a.w};
}

// c += a b^T
SLUICE_DEVICE void multiply(Tile& c, const uint4& a, const uint4& b) {
  mma<Dtype::kF16>(c[0], a, b.x, b.y);
  mma<Dtype::kF16>(c[1], a, b.z, b.w);
}

// 16 columns of a chunk's keys or queries, as the `b` of `multiply`.
SLUICE_DEVICE uint4 load_columns(const char* rows, int step) {
  const int lane = lane_index();
  return ldmatrix(shared_address(rows) +
                  swizzled<kRowBytes>(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
}

SLUICE_DEVICE float decay(float log) { return fast_exp2(kLog2E * log); }

// What depends on no state. One warp does it.
SLUICE_DEVICE void solve(Chunk& chunk) {
  const int token = lane_index() % kDeltaChunk;
  float log_sum = 0;
#pragma unroll
  for (int s = 0; s < kDeltaChunk; ++s) log_sum += s <= token ? chunk.gates[s].log_decay : 0;
  if (lane_index() < kDeltaChunk) chunk.log_sums[token] = log_sum;
  __syncwarp();

  Tile overlaps = {}, scores = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 keys = load_columns(chunk.keys, step), queries = load_columns(chunk.queries, step);
    multiply(overlaps, {keys.x, keys.z, keys.y, keys.w}, keys);
    multiply(scores, {queries.x, queries.z, queries.y, queries.w}, keys);
  }
  const auto decayed = [&](float x, int t, int s) {
    return x * decay(chunk.log_sums[t] - chunk.log_sums[s]);
  };
  for_each_element(scores, [&](float& x, int t, int s) { x = s <= t ? decayed(x, t, s) : 0; });
  chunk.scores[lane_index()] = as_transposed_operand(scores);
  for_each_element(overlaps,
                   [&](float& x, int t, int s) { x = s < t ? chunk.gates[t].beta * decayed(x, t, s) : 0; });
  const auto own_pair = [&](int row, int half) -> float2& {
    return reinterpret_cast<float2&>(chunk.matrix[own_row() + row][own_column(half)]);
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    own_pair(0, half) = {overlaps[half].x, overlaps[half].y};
    own_pair(8, half) = {overlaps[half].z, overlaps[half].w};
  }
  __syncwarp();

  // Forward substitution, with a column for each lane.
  float column[kDeltaChunk];
#pragma unroll
  for (int t = 0; t < kDeltaChunk; ++t) {
    column[t] = t == token ? 1 : 0;
#pragma unroll
    for (int s = 0; s < t; ++s) column[t] = fmaf(-chunk.matrix[t][s], column[s], column[t]);
  }
  __syncwarp();
  if (lane_index() < kDeltaChunk) {
#pragma unroll
    for (int t = 0; t < kDeltaChunk; ++t) chunk.matrix[t][token] = column[t];
  }
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 upper = own_pair(0, half), lower = own_pair(8, half);
    overlaps[half] = {upper.x, upper.y, lower.x, lower.y};
  }
  chunk.inverse[lane_index()] = as_transposed_operand(overlaps);
}

// One head of one sequence. Tokens are counted from the start of the first chunk.
class DeltaRule {
 public:
  SLUICE_DEVICE DeltaRule(const ScanParams& p, const Sequence& sequence)
      : p_(p),
        layout_(p.key_dim, p.value_dim),
        stored_(p.state.of(sequence) + head() * layout_.floats()),
        first_new_(sequence.position % kDeltaChunk),
        first_row_(sequence.first_row - first_new_),
        end_(first_new_ + sequence.rows),
        confirmed_end_(first_new_ + sequence.confirmed_rows()) {
    for_each_stored_part([&](float4& own, float4& stored) { own = stored; },
                         sequence.position >= kDeltaChunk);
  }

  SLUICE_DEVICE void run() {
    __shared__ Chunk chunks[kChunks];
    for (int first = 0; first < end_; first += kChunks * kDeltaChunk) {
      const int count = min(kChunks, ceil_div(end_ - first, kDeltaChunk));
      const auto for_each_token = [&](auto visit) {
        for (int i = threadIdx.x / kTokenLanes; i < count * kDeltaChunk; i += kDeltaThreads / kTokenLanes)
          visit(first + i, chunks[i / kDeltaChunk]);
      };
      __syncthreads();
      for_each_token([&](int token, Chunk& chunk) { load_token(token, chunk); });
      __syncthreads();
      for_each_token([&](int token, const Chunk& chunk) { keep_token(token, chunk); });
      if (warp_index() < count) solve(chunks[warp_index()]);
      __syncthreads();
      if (first_value() >= p_.value_dim) continue;
#pragma unroll 1
      for (int i = 0; i < count; ++i) apply(first + i * kDeltaChunk, chunks[i]);
    }
  }

 private:
  static constexpr int kOwnQuads = kDeltaMaxDim / 4 / kTokenLanes;

  static SLUICE_DEVICE int head() { return blockIdx.x; }
  static SLUICE_DEVICE int first_value() { return 16 * warp_index(); }
  // Odd tokens take their quads in another order, so that two tokens of a half warp use different banks.
  static SLUICE_DEVICE int own_quad(int i) { return (i * kTokenLanes) ^ (threadIdx.x % (2 * kTokenLanes)); }
  static SLUICE_DEVICE int quad_offset(int token, int quad) {
    return swizzled<kRowBytes>(token % kDeltaChunk, quad / 2) + quad % 2 * 8;
  }

  SLUICE_DEVICE int last_chunk_start() const { return confirmed_end_ / kDeltaChunk * kDeltaChunk; }
  SLUICE_DEVICE bool is_new(int token) const { return token >= first_new_ && token < end_; }
  SLUICE_DEVICE bool must_keep(int token) const {
    return token >= max(first_new_, last_chunk_start()) && token < confirmed_end_;
  }

  SLUICE_DEVICE uint2& kept_key(int token, int quad) const {
    return reinterpret_cast<uint2*>(stored_ +
                                    layout_.keys_at())[token % kDeltaChunk * layout_.key_columns / 4 + quad];
  }
  SLUICE_DEVICE float& kept_value(int token, int column) const {
    return stored_[layout_.values_at() + token % kDeltaChunk * layout_.value_columns + column];
  }
  SLUICE_DEVICE Gates& kept_gates(int token) const {
    return reinterpret_cast<Gates*>(stored_ + layout_.gates_at())[token % kDeltaChunk];
  }

  template <typename Visit>
  SLUICE_DEVICE void for_each_stored_part(Visit visit, bool is_wanted) {
    if (!is_wanted || first_value() >= p_.value_dim) return;
    auto* stored = reinterpret_cast<float4*>(stored_ + first_value() * layout_.key_columns) + lane_index();
#pragma unroll
    for (int n = 0; n < 2 * kSteps; ++n) {
      if (8 * n < layout_.key_columns) visit(state_[n / 2][n % 2], stored[n * kWarpSize]);
    }
  }

  // A token outside the step gets zeros.
  SLUICE_DEVICE void load_unit_vector(int token, int first_column, char* rows) const {
    const float* source =
        row_of(p_.input, first_row_ + token) + first_column + head() / p_.heads_per_key * p_.key_dim;
    float4 quads[kOwnQuads];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i) {
      const float4 four = quads[i] = load_quad(source, 4 * own_quad(i), is_new(token) ? p_.key_dim : 0);
      squares += (four.x * four.x + four.y * four.y) + (four.z * four.z + four.w * four.w);
    }
    const float factor = 1 / sqrtf(warp_sum<kTokenLanes>(squares) + 1e-6F);
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i) {
      const float4 unit = each([&](float x) { return x * factor; }, quads[i]);
      *reinterpret_cast<uint2*>(rows + quad_offset(token, own_quad(i))) = {pack_f16(unit.x, unit.y),
                                                                           pack_f16(unit.z, unit.w)};
    }
  }

  SLUICE_DEVICE void load_token(int token, Chunk& chunk) const {
    load_unit_vector(token, p_.queries_at, chunk.queries);
    load_unit_vector(token, p_.keys_at, chunk.keys);
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i) {
      if (token < first_new_ && 4 * own_quad(i) < layout_.key_columns)
        *reinterpret_cast<uint2*>(chunk.keys + quad_offset(token, own_quad(i))) =
            kept_key(token, own_quad(i));
    }
    if (threadIdx.x % kTokenLanes != 0) return;
    Gates gates = token < first_new_ ? kept_gates(token) : Gates{};
    if (is_new(token)) {
      const float time_step =
          softplus(row_of(p_.time_steps, first_row_ + token)[head()] + p_.dt_bias[head()]);
      gates = {clamp(-p_.decay_rate[head()] * time_step, kLeastLogDecay, infinity()),
               sigmoid(row_of(p_.betas, first_row_ + token)[head()])};
    }
    chunk.gates[token % kDeltaChunk] = gates;
  }

  SLUICE_DEVICE void keep_token(int token, const Chunk& chunk) const {
    if (!must_keep(token)) return;
#pragma unroll
    for (int i = 0; i < kOwnQuads; ++i) {
      if (4 * own_quad(i) < layout_.key_columns)
        kept_key(token, own_quad(i)) =
            *reinterpret_cast<const uint2*>(chunk.keys + quad_offset(token, own_quad(i)));
    }
    if (threadIdx.x % kTokenLanes == 0) kept_gates(token) = chunk.gates[token % kDeltaChunk];
  }

  // Its tiles are transposed: they have a row for each of the warp's values, and a column for each token.
  SLUICE_DEVICE void apply(int first, const Chunk& chunk) {
    Tile errors = {}, recalled = {}, outputs = {}, changes = {};
    for_each_element(errors, [&](float& value, int row, int t) {
      const int token = first + t, column = first_value() + row;
      if (column >= p_.value_dim || token >= end_) return;
      value = token < first_new_
                  ? kept_value(token, column)
                  : row_of(p_.input, first_row_ + token)[p_.values_at + head() * p_.value_dim + column];
      if (must_keep(token)) kept_value(token, column) = value;
    });
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 state = as_f16_operand(state_[step][0], state_[step][1]);
      multiply(recalled, state, load_columns(chunk.keys, step));
      multiply(outputs, state, load_columns(chunk.queries, step));
    }
    const auto since_start = [&](float& x, int, int t) { x *= decay(chunk.log_sums[t]); };
    for_each_element(recalled, since_start);
    for_each_element(outputs, since_start);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      errors[half] = each([](float value, float old) { return value - old; }, errors[half], recalled[half]);
    for_each_element(errors, [&](float& x, int, int t) { x *= chunk.gates[t].beta; });
    // Through references these would be loaded in halves, which conflict in the banks.
    const uint4 inverse = chunk.inverse[lane_index()], scores = chunk.scores[lane_index()];
    multiply(changes, as_f16_operand(errors[0], errors[1]), inverse);
    multiply(outputs, as_f16_operand(changes[0], changes[1]), scores);
    const float scale = 1 / sqrtf(p_.key_dim);
    for_each_element(outputs, [&](float x, int row, int t) {
      if (is_new(first + t) && first_value() + row < p_.value_dim)
        row_of(p_.output, first_row_ + first + t)[head() * p_.value_dim + first_value() + row] = x * scale;
    });
    if (first + kDeltaChunk > end_) return;
    advance_state(chunk, changes);
    for_each_stored_part([](float4& own, float4& stored) { stored = own; },
                         first + kDeltaChunk == last_chunk_start());
  }

  SLUICE_DEVICE void advance_state(const Chunk& chunk, Tile& changes) {
    const float log_sum = chunk.log_sums[kDeltaChunk - 1];
    for_each_element(changes, [&](float& x, int, int t) { x *= decay(log_sum - chunk.log_sums[t]); });
    const uint4 packed = as_f16_operand(changes[0], changes[1]);
    const float kept = decay(log_sum);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 keys = ldmatrix_transposed(
          shared_address(chunk.keys) + swizzled<kRowBytes>(lane_index() % 16, 2 * step + lane_index() / 16));
      // The tensor cores truncate, so the state that is carried on is added apart from them.
      Tile added = {};
      multiply(added, packed, keys);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        state_[step][half] =
            each([&](float s, float x) { return fmaf(s, kept, x); }, state_[step][half], added[half]);
    }
  }

  const ScanParams& p_;
  const DeltaLayout layout_;
  float* const stored_;
  const int first_new_;
  const int first_row_;  // that token 0 would have
  const int end_;
  const int confirmed_end_;
  Tile state_[kSteps] = {};  // the warp's rows of S
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kDeltaThreads)
    gated_delta(const __grid_constant__ ScanParams p) {
  if (blockIdx.y < p.sequences.size()) DeltaRule(p, p.sequences[blockIdx.y]).run();
}

}  // namespace sluice::cuda
