// The vector operations on NEON, with or without the dot-product instructions. simd.h says what each does.
#pragma once

#include <arm_neon.h>

inline Vec load(const Fp16* from) { return vcvt_f32_f16(read_as<float16x4_t>(from)); }
inline Vec load(const Bf16* from) { return Vec(vshll_n_u16(read_as<uint16x4_t>(from), 16)); }
inline Vec load(const int8_t* from) {
  const int8x8_t bytes = int8x8_t(vdup_n_s32(read_as<int32_t>(from)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

inline void store_low_bytes(int8_t* to, IntVec value) {
  const int8x8_t bytes = vqtbl1_s8(int8x16_t(value), uint8x8_t{0, 4, 8, 12});
  std::memcpy(to, &bytes, kLanes);
}

inline float widen(Fp16 value) { return read_as<__fp16>(&value); }
inline Fp16 to_fp16(float value) {
  const __fp16 rounded = value;
  return read_as<Fp16>(&rounded);
}

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

// NEON has no instruction that adds pairs of int16 products. So the pairs' first members go to the vector's low half and
// their second members to its high half, and each half takes one multiply-add.
inline IntVec load_pairs(const int8_t* from) {
  return IntVec(vmovl_s8(vtbl1_s8(vld1_s8(from), int8x8_t{0, 2, 4, 6, 1, 3, 5, 7})));
}
inline void add_pair_products(IntVec inputs, IntVec weights, IntVec& sums) {
  sums = vmlal_laneq_s16(sums, vget_low_s16(int16x8_t(weights)), int16x8_t(inputs), 0);
  sums = vmlal_high_laneq_s16(sums, int16x8_t(weights), int16x8_t(inputs), 1);
}

using Level = int8_t;

#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kHasDotProduct = true;

inline void add_quad_products(IntVec inputs, IntVec levels, IntVec& sums) {
  sums = vdotq_s32(sums, int8x16_t(levels), int8x16_t(inputs));
}
inline IntVec finish_quad_sums(IntVec sums) { return sums; }
#else
constexpr bool kHasDotProduct = false;

inline void add_quad_products(IntVec inputs, IntVec levels, IntVec& sums) {
  const int8x16_t a = int8x16_t(inputs), b = int8x16_t(levels);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  sums = IntVec(vaddq_s16(int16x8_t(sums), pairs));
}
inline IntVec finish_quad_sums(IntVec sums) { return vpaddlq_s16(int16x8_t(sums)); }
#endif

inline ByteVec look_up(const uint8_t* table, ByteVec indices) { return vqtbl1q_u8(vld1q_u8(table), indices); }
inline void unzip(const Bf16* weights, ByteVec& low_bytes, ByteVec& high_bytes) {
  const uint8x16_t first = read_as<uint8x16_t>(weights), second = read_as<uint8x16_t>(weights + 2 * kLanes);
  low_bytes = vuzp1q_u8(first, second), high_bytes = vuzp2q_u8(first, second);
}
inline void zip(ByteVec low_bytes, ByteVec high_bytes, Bf16* weights) {
  write(weights, vzip1q_u8(low_bytes, high_bytes));
  write(weights + 2 * kLanes, vzip2q_u8(low_bytes, high_bytes));
}

inline void relax() { asm volatile("isb"); }
