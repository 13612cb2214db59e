// One vector type over AVX2 and AVX-512. No other file names an instruction set.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "abi.h"

#ifdef __AVX512F__
#define INTRINSIC(name) _mm512_##name
constexpr Index kLanes = 16, kRegisters = 32;
using HalfVec = __m256i;
using RawVec = __m512i;
#else
#define INTRINSIC(name) _mm256_##name
constexpr Index kLanes = 8, kRegisters = 16;
using HalfVec = __m128i;
using RawVec = __m256i;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));

using AliasedInt16 = int16_t __attribute__((may_alias));

constexpr Index kCacheLine = 64;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves no bits for a fraction

// Calls `body` with a value whose type is the floating-point one that `element` names.
template <class Body>
void with_element(Element element, Body body) {
  switch (element) {
    case Element::fp32: return body(float{});
    case Element::fp16: return body(Fp16{});
    case Element::bf16: return body(Bf16{});
    case Element::int8: __builtin_trap();
  }
}

template <class To>
To read_as(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Vec load(const float* from) { return INTRINSIC(loadu_ps)(from); }
inline Vec load(const Fp16* from) { return INTRINSIC(cvtph_ps)(read_as<HalfVec>(from)); }
inline Vec load(const Bf16* from) { return Vec(IntVec(INTRINSIC(cvtepu16_epi32)(read_as<HalfVec>(from))) << 16); }
inline void store(float* to, Vec value) { INTRINSIC(storeu_ps)(to, value); }

inline float widen(float value) { return value; }
inline float widen(Fp16 value) { return _cvtsh_ss(value.bits); }
inline float widen(Bf16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  return read_as<float>(&bits);
}

inline void narrow(float value, float& to) { to = value; }
// A value beyond fp16's range becomes NaN, which reaches the logits and fails its request. Clamping it, or an infinite key
// whose weight is zero, would give a wrong answer in silence.
inline void narrow(float value, Fp16& to) {
  constexpr float kLargest = 65504;
  constexpr uint16_t kNan = 0x7e00;
  to.bits = std::abs(value) <= kLargest ? _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT) : kNan;
}

inline Vec splat(float value) { return INTRINSIC(set1_ps)(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return INTRINSIC(fmadd_ps)(a, b, c); }
// Both return `b` when either side is NaN.
inline Vec max(Vec a, Vec b) { return INTRINSIC(max_ps)(a, b); }
inline Vec min(Vec a, Vec b) { return INTRINSIC(min_ps)(a, b); }

// Here each lane holds two int16.
inline IntVec load_pairs(const int8_t* from) { return IntVec(INTRINSIC(cvtepi8_epi16)(read_as<HalfVec>(from))); }
inline void add_pair_products(IntVec a, IntVec b, IntVec& sums) {
#ifdef __AVX512VNNI__
  sums = IntVec(_mm512_dpwssd_epi32(RawVec(sums), RawVec(a), RawVec(b)));
#else
  sums += IntVec(INTRINSIC(madd_epi16)(RawVec(a), RawVec(b)));
  asm("" : "+v"(sums));  // or the compiler regroups the additions, and runs out of registers
#endif
}

inline void relax() { _mm_pause(); }

inline IntVec lane_numbers() {
  IntVec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Folds the lanes pairwise, always in the same order.
template <class Combine>
float reduce(Vec value, Combine combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vec partner{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) partner[lane] = value[lane ^ distance];
    value = combine(value, partner);
  }
  return value[0];
}
inline float sum_of(Vec value) { return reduce(value, [](Vec a, Vec b) { return a + b; }); }
inline float max_of(Vec value) { return reduce(value, [](Vec a, Vec b) { return max(a, b); }); }

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
