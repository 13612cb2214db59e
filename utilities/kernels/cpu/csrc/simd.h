// One vector type over AVX2, AVX-512 and NEON. Code that uses it needs to name no instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "abi.h"

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#else
constexpr Index kLanes = 4, kRegisters = 32;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
using ByteVec = uint8_t __attribute__((vector_size(kLanes * 4)));

using AliasedInt16 = int16_t __attribute__((may_alias));

constexpr Index kPanelVecs = kPanelWidth / kLanes;
constexpr Index kCacheLine = 64;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves no bits for a fraction

template <class To>
To read_as(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
void write(void* to, Vector value) {
  std::memcpy(to, &value, sizeof value);
}

// Each architecture's file defines these, and `kHasDotProduct` and `Level`.
inline Vec load(const Fp16* from);
inline Vec load(const Bf16* from);
inline Vec load(const int8_t* from);
inline void store_low_bytes(int8_t* to, IntVec value);
inline float widen(Fp16 value);
inline Fp16 to_fp16(float value);
inline Vec splat(float value);
inline Vec fma(Vec a, Vec b, Vec c);
// Both return `b` when either side is NaN.
inline Vec max(Vec a, Vec b);
inline Vec min(Vec a, Vec b);
// Adds two products to each lane. Every lane of `inputs` holds the same two int16, and `weights` come from `load_pairs`.
inline IntVec load_pairs(const int8_t* from);
inline void add_pair_products(IntVec inputs, IntVec weights, IntVec& sums);
// Adds four products of bytes to each lane: signed `inputs` times `levels` of the type `Level`. Without a dot-product
// instruction those must be so small and so few that no sum passes 16 bits, as a lane of `sums` is two int16 until
// `finish_quad_sums` adds them up.
inline void add_quad_products(IntVec inputs, IntVec levels, IntVec& sums);
inline IntVec finish_quad_sums(IntVec sums);
// Only where `Level` is unsigned. Both take signed bytes above -128, and a byte whose sign is 0 may come out as anything.
inline IntVec magnitudes(IntVec bytes);
inline IntVec times_signs(IntVec bytes, IntVec signs);
// Replaces each byte, which must be below 16, by that entry of the table.
inline ByteVec look_up(const uint8_t* table, ByteVec indices);
// Splits two vectors of weights into their low and their high bytes, in an order that `zip` undoes.
inline void unzip(const Bf16* weights, ByteVec& low_bytes, ByteVec& high_bytes);
inline void zip(ByteVec low_bytes, ByteVec high_bytes, Bf16* weights);
// Tells the processor that this thread is waiting in a loop.
inline void relax();

#ifdef __aarch64__
#include "arm.h"
#else
#include "x86.h"
#endif

inline Vec load(const float* from) { return read_as<Vec>(from); }
inline void store(float* to, Vec value) {
  using UnalignedVec = float __attribute__((vector_size(sizeof(Vec)), aligned(4), may_alias));
  *reinterpret_cast<UnalignedVec*>(to) = value;
}

inline float widen(float value) { return value; }
inline float widen(Bf16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  return read_as<float>(&bits);
}

inline void narrow(float value, float& to) { to = value; }
// A value beyond fp16's range becomes NaN, which reaches the logits and fails its request. Clamping it, or an infinite key
// whose weight is zero, would give a wrong answer in silence.
inline void narrow(float value, Fp16& to) {
  constexpr float kLargest = 65504;
  constexpr Fp16 kNan{0x7e00};
  to = std::abs(value) <= kLargest ? to_fp16(value) : kNan;
}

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
