// One token's step of the ops that carry state. Going token by token makes the result independent of
// chunking.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace sluice::cpu::SLUICE_ISA {

inline void causal_conv(const float* const* inputs, const float* const* weights, int taps, int count,
                        float* out) {
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = multiply_add(load(inputs[tap] + i, lanes), load(weights[tap] + i, lanes), sum);
    }
    store(out + i, sum * sigmoid(sum), lanes);
  });
}

// The state's columns are independent, so a strip of them is read twice while it is in L1.
template <int kVectors>
SLUICE_INLINE void delta_strips(const DeltaStep step, int column) {
  for (; column + kVectors * kLanes <= step.padded_dim; column += kVectors * kLanes) {
    const auto lanes = [&](int v) {
      return greater(0, lesser(kLanes, step.value_dim - column - v * kLanes));
    };
    const Floats decay = splat(step.decay);
    Floats change[kVectors] = {};
    for (int k = 0; k < step.key_dim; ++k) {
      const float* state = step.state + k * step.padded_dim + column;
      SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
        change[v] = multiply_add(load(state + v * kLanes), splat(step.key[k]), change[v]);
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
      SLUICE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats updated = multiply_add(change[v], key, load(state + v * kLanes) * decay);
        store(state + v * kLanes, updated);
        output[v] = multiply_add(updated, query, output[v]);
      }
    }
    SLUICE_UNROLL for (int v = 0; v < kVectors; ++v)
        store(step.output + column + v * kLanes, output[v], lanes(v));
  }
  if constexpr (kVectors > 1) delta_strips<1>(step, column);
}

inline void delta_step(const DeltaStep& step) { delta_strips<2 * kQueryVectors>(step, 0); }

}  // namespace sluice::cpu::SLUICE_ISA
