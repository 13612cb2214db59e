// The exponential and the activations, on vectors.
#pragma once

#include "simd.h"

// Horner's rule, highest power first.
template <class... Rest>
Vec polynomial(Vec x, float leading, Rest... rest) {
  Vec sum = splat(leading);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// Exactly 1 at 0 and exactly 0 far below it. Attention relies on both.
inline Vec exp(Vec x) {
  constexpr float kLowest = -60, kHighest = 87;  // kLowest keeps products clear of slow subnormals
  const Vec clamped = min(splat(kHighest), max(splat(kLowest), x));
  const Vec power = fma(clamped, splat(1.44269504f), splat(kRounder)) - kRounder;
  // ln 2 in two parts, so that the remainder keeps its low bits.
  const Vec remainder = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), clamped));
  const Vec series = polynomial(remainder, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f);
  const Vec two_to_power = Vec((__builtin_convertvector(power, IntVec) + 127) << 23);
  return x < kLowest ? Vec{} : series * two_to_power;
}

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// Near zero it uses the Taylor series, because the formula with the sigmoid cancels there.
inline Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec series = x * polynomial(square, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f);
  return square < 0.0625f ? series : 2.f * sigmoid(2.f * x) - 1.f;
}

inline Vec soft_cap(Vec x, float cap) { return cap * tanh(x / cap); }

// x * tanh(log(1 + e^x)), in a form that needs no logarithm.
inline Vec mish(Vec x) {
  const Vec power = exp(min(splat(20), x)), product = power * (power + 2.f);
  return x * (product / (product + 2.f));
}

inline Vec relu6(Vec x) { return min(splat(6), max(Vec{}, x)); }

// Through erf as in Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
inline Vec normal_cdf(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f;
  const Vec t = 1.f / fma(z, splat(0.3275911f), splat(1));
  const Vec series = polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.f);
  const Vec tail = 0.5f * series * exp(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

inline Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return max(Vec{}, x);
    case Activation::silu: return x * sigmoid(x);
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::quick_gelu: return x * sigmoid(1.702f * x);
    case Activation::mish: return mish(x);
    case Activation::elu: return x > 0.f ? x : exp(x) - 1.f;
    case Activation::leaky_relu: return x > 0.f ? x : 0.01f * x;
    case Activation::relu6: return relu6(x);
    case Activation::hardswish: return x * (relu6(x + 3.f) / 6.f);
    case Activation::sigmoid: return sigmoid(x);
    case Activation::tanh: return tanh(x);
    case Activation::relu2: return max(Vec{}, x) * max(Vec{}, x);
    case Activation::swiglu_oai: x = min(splat(kSwigluLimit), x); return x * sigmoid(1.702f * x);
  }
  return x;
}

// What an activated gate multiplies.
inline Vec gated_value(Vec x, Activation activation) {
  return activation == Activation::swiglu_oai ? min(splat(kSwigluLimit), max(splat(-kSwigluLimit), x)) + 1.f : x;
}
