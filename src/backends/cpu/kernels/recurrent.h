// One token's step of the ops that carry state. Going token by token makes the result independent of
// chunking.
#pragma once

#include "backends/cpu/kernels/rowwise.h"

namespace sluice::cpu::SLUICE_ISA {

inline void causal_conv(const float* const* inputs, const float* const* weights, int taps, const float* bias,
                        Activation activation, int count, float* out) {
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    Floats total = bias != nullptr ? load(bias + i, lanes) : Floats{};
    for (int tap = 0; tap < taps; ++tap) {
      total = multiply_add(load(inputs[tap] + i, lanes), load(weights[tap] + i, lanes), total);
    }
    store(out + i, total, lanes);
  });
  activate(activation, out, count, out);
}

// A step may be given only some of a head's columns. It goes on to the end of their padding.
SLUICE_INLINE int padded_columns(int columns) { return (columns + kMaxLanes - 1) / kMaxLanes * kMaxLanes; }

// The state's columns are independent, so a strip of them is read twice while it is in L1.
template <int kVectors, bool kChannelDecay>
SLUICE_INLINE void delta_strips(const DeltaStep step, int column) {
  for (; column + kVectors * kLanes <= padded_columns(step.value_dim); column += kVectors * kLanes) {
    const auto lanes = [&](int v) {
      return greater(0, lesser(kLanes, step.value_dim - column - v * kLanes));
    };
    const Floats decay = splat(kChannelDecay ? 1 : step.decay);
    Floats change[kVectors] = {};
    for (int k = 0; k < step.key_dim; ++k) {
      const float* state = step.state + k * step.padded_dim + column;
      const Floats key = splat(kChannelDecay ? step.key[k] * step.channel_decays[k] : step.key[k]);
      SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
        change[v] = multiply_add(load(state + v * kLanes), key, change[v]);
      }
    }
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
      change[v] = (load(step.value + column + v * kLanes, lanes(v)) - change[v] * decay) * step.beta;
    }
    Floats output[kVectors] = {};
    for (int k = 0; k < step.key_dim; ++k) {
      float* state = step.state + k * step.padded_dim + column;
      const Floats key = splat(step.key[k]);
      const Floats query = splat(step.query[k]);
      const Floats kept = kChannelDecay ? splat(step.channel_decays[k]) : decay;
      SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats updated = multiply_add(change[v], key, load(state + v * kLanes) * kept);
        store(state + v * kLanes, updated);
        output[v] = multiply_add(updated, query, output[v]);
      }
    }
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v)
        store(step.output + column + v * kLanes, output[v], lanes(v));
  }
  if constexpr (kVectors > 1) delta_strips<kVectors / 2, kChannelDecay>(step, column);
}

inline void delta_step(const DeltaStep& step) {
  if (step.channel_decays != nullptr) return delta_strips<2 * kQueryVectors, true>(step, 0);
  delta_strips<2 * kQueryVectors, false>(step, 0);
}

template <int kVectors>
SLUICE_INLINE void scan_strips(const ScanStep step, int column) {
  for (; column + kVectors * kLanes <= padded_columns(step.head_dim); column += kVectors * kLanes) {
    const auto lanes = [&](int v) { return greater(0, lesser(kLanes, step.head_dim - column - v * kLanes)); };
    const bool is_whole = lanes(kVectors - 1) == kLanes;
    const Floats decay = splat(step.decay);
    Floats input[kVectors];
    Floats output[kVectors];
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const float* source = step.x + column + v * kLanes;
      const Floats x = is_whole ? load(source) : load(source, lanes(v));
      input[v] = x * step.dt;
      output[v] = x * step.skip;
    }
    for (int n = 0; n < step.state_dim; ++n) {
      float* state = step.state + n * step.padded_dim + column;
      const Floats b = splat(step.b[n]);
      const Floats c = splat(step.c[n]);
      SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats updated = multiply_add(input[v], b, load(state + v * kLanes) * decay);
        store(state + v * kLanes, updated);
        output[v] = multiply_add(updated, c, output[v]);
      }
    }
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* target = step.output + column + v * kLanes;
      is_whole ? store(target, output[v]) : store(target, output[v], lanes(v));
    }
  }
  if constexpr (kVectors > 1) scan_strips<kVectors / 2>(step, column);
}

// Four vectors are the most that divide the usual head of 64 on every instruction set.
inline void scan_step(const ScanStep& step) { scan_strips<4>(step, 0); }

inline void softmax_pool(const float* const* values, const float* const* scores, int rows, int count,
                         float* out) {
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    Floats highest = load(scores[0] + i, lanes);
    for (int row = 1; row < rows; ++row) highest = greater(highest, load(scores[row] + i, lanes));
    Floats weights{};
    Floats total{};
    for (int row = 0; row < rows; ++row) {
      const Floats weight = exp2((load(scores[row] + i, lanes) - highest) * kLog2E);
      weights += weight;
      total = multiply_add(load(values[row] + i, lanes), weight, total);
    }
    store(out + i, total / weights, lanes);
  });
}

}  // namespace sluice::cpu::SLUICE_ISA
