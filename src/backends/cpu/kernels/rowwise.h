// Kernels over one row of activations.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace sluice::cpu::SLUICE_ISA {

// out = function(inputs...), element by element.
template <typename Function, typename... Inputs>
SLUICE_INLINE void map(float* out, int count, Function function, const Inputs*... inputs) {
  for_each_vector(count, [&](int i, int lanes)
                             SLUICE_LAMBDA { store(out + i, function(load(inputs + i, lanes)...), lanes); });
}

inline void add(const float* a, const float* b, int count, float* out) {
  map(out, count, [](Floats x, Floats y) SLUICE_LAMBDA { return x + y; }, a, b);
}

inline void scale(const float* x, float factor, int count, float* out) {
  map(out, count, [=](Floats value) SLUICE_LAMBDA { return value * factor; }, x);
}

inline void add_scaled(const float* x, float factor, int count, float* total) {
  map(
      total, count,
      [=](Floats value, Floats old) SLUICE_LAMBDA { return multiply_add(value, splat(factor), old); }, x,
      total);
}

inline void exp(const float* x, int count, float* out) {
  map(out, count, [](Floats value) SLUICE_LAMBDA { return exp2(value * kLog2E); }, x);
}

inline float sum(const float* x, int count) {
  Floats total{};
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA { total += load(x + i, lanes); });
  return lane_sum(total);
}

inline void to_f16(const float* x, int count, uint16_t* out) {
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    store(out + i, narrow(within_f16(load(x + i, lanes))), lanes);
  });
}

inline void norm(const float* x, int count, float epsilon, bool centre, const float* weight,
                 const float* bias, float* out) {
  if (centre) {
    const float mean = sum(x, count) / static_cast<float>(count);
    map(out, count, [=](Floats value) SLUICE_LAMBDA { return value - mean; }, x);
    x = out;
  }
  Floats squares{};
  for_each_vector(count, [&](int i, int lanes) SLUICE_LAMBDA {
    const Floats value = load(x + i, lanes);
    squares = multiply_add(value, value, squares);
  });
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / static_cast<float>(count) + epsilon);
  if (weight != nullptr) {
    map(out, count, [=](Floats value, Floats by) SLUICE_LAMBDA { return value * factor * by; }, x, weight);
  } else {
    scale(x, factor, count, out);
  }
  if (bias != nullptr) add(out, bias, count, out);
}

inline void rope(float* first, float* second, const float* angles, int pairs) {
  for_each_vector(pairs, [&](int i, int lanes) SLUICE_LAMBDA {
    const Floats cosine = load(angles + i, lanes);
    const Floats sine = load(angles + pairs + i, lanes);
    const Floats a = load(first + i, lanes);
    const Floats b = load(second + i, lanes);
    store(first + i, a * cosine - b * sine, lanes);
    store(second + i, b * cosine + a * sine, lanes);
  });
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
SLUICE_INLINE Floats gelu_erf(Floats x) {
  const Floats z = greater(x, -x) * 0.707106781F;
  const Floats t = 1.0F / (1.0F + 0.3275911F * z);
  const Floats series =
      t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
  const Floats tail = 0.5F * series * exp2(z * z * -kLog2E);
  return x * (x < 0 ? tail : 1.0F - tail);
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short since that argument is at most a third.
SLUICE_INLINE Floats softplus(Floats x) {
  const Floats e = exp2(lesser(-x, x) * kLog2E);
  const Floats s = e / (2.0F + e);
  Floats series = splat(2.0F / 15);
  SLUICE_UNROLL for (int power = 13; power > 0; power -= 2) series =
      multiply_add(series, s * s, splat(2.0F / static_cast<float>(power)));
  return multiply_add(series, s, greater(Floats{}, x));
}

SLUICE_INLINE Floats signed_sqrt(Floats x) {
  Floats root = greater(splat(1e-6F), greater(-x, x));
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(root[lane]);
  return x < 0 ? -root : x > 0 ? root : x;
}

// Calls body(function), so that the choice is made outside the loop.
template <typename Body>
SLUICE_INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kSilu:
      return body([](Floats x) SLUICE_LAMBDA { return x * sigmoid(x); });
    case Activation::kGeluTanh:
      return body([](Floats x)
                      SLUICE_LAMBDA { return x * sigmoid(1.59576912F * (x + 0.044715F * x * x * x)); });
    case Activation::kGeluErf:
      return body([](Floats x) SLUICE_LAMBDA { return gelu_erf(x); });
    case Activation::kRelu:
      return body([](Floats x) SLUICE_LAMBDA { return greater(Floats{}, x); });
    case Activation::kSigmoid:
      return body([](Floats x) SLUICE_LAMBDA { return sigmoid(x); });
    case Activation::kTanh:
      return body([](Floats x) SLUICE_LAMBDA { return tanh(x); });
    case Activation::kRelu2:
      return body([](Floats x) SLUICE_LAMBDA { return greater(Floats{}, x) * greater(Floats{}, x); });
    case Activation::kSoftplus:
      return body([](Floats x) SLUICE_LAMBDA { return softplus(x); });
    case Activation::kIdentity:
      return body([](Floats x) SLUICE_LAMBDA { return x; });
    case Activation::kSignedSqrt:
      return body([](Floats x) SLUICE_LAMBDA { return signed_sqrt(x); });
  }
}

inline void activate(Activation activation, const float* x, int count, float* out) {
  with_activation(activation, [&](auto function) SLUICE_LAMBDA { map(out, count, function, x); });
}

inline void glu(Gating gating, const float* gate, const float* up, int count, float* out) {
  if (gating.limit > 0 && gating.form == Gating::Form::kGptOss) {
    const auto clamped = [limit = splat(gating.limit)](Floats g, Floats u) SLUICE_LAMBDA {
      g = lesser(limit, g);
      return g * sigmoid(1.702F * g) * (greater(-limit, lesser(limit, u)) + 1.0F);
    };
    return map(out, count, clamped, gate, up);
  }
  const Floats limit = splat(gating.limit);
  const Floats before = gating.form == Gating::Form::kClampBefore ? limit : splat(__builtin_inff());
  const Floats after = gating.form == Gating::Form::kClampAfter ? limit : splat(__builtin_inff());
  with_activation(gating.activation, [&](auto function) SLUICE_LAMBDA {
    if (gating.limit == 0)
      return map(out, count, [=](Floats g, Floats u) SLUICE_LAMBDA { return function(g) * u; }, gate, up);
    const auto clamped = [=](Floats g, Floats u) SLUICE_LAMBDA {
      return lesser(after, function(lesser(before, g))) * greater(-limit, lesser(limit, u));
    };
    map(out, count, clamped, gate, up);
  });
}

}  // namespace sluice::cpu::SLUICE_ISA
