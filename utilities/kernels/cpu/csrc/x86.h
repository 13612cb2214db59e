// The vector operations on AVX2 and AVX-512. simd.h says what each does.
#pragma once

#include <immintrin.h>

#ifdef __AVX512F__
#define INTRINSIC(name) _mm512_##name
using HalfVec = __m256i;
using RawVec = __m512i;
inline __m128i load_lane_bytes(const void* from) { return read_as<__m128i>(from); }
#else
#define INTRINSIC(name) _mm256_##name
using HalfVec = __m128i;
using RawVec = __m256i;
inline __m128i load_lane_bytes(const void* from) { return _mm_cvtsi64_si128(read_as<int64_t>(from)); }
#endif

inline Vec load(const Fp16* from) { return INTRINSIC(cvtph_ps)(read_as<HalfVec>(from)); }
inline Vec load(const Bf16* from) { return Vec(IntVec(INTRINSIC(cvtepu16_epi32)(read_as<HalfVec>(from))) << 16); }
inline Vec load(const int8_t* from) { return INTRINSIC(cvtepi32_ps)(INTRINSIC(cvtepi8_epi32)(load_lane_bytes(from))); }

inline void store_low_bytes(int8_t* to, IntVec value) {
#ifdef __AVX512F__
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(RawVec(value)));
#else
  const __m256i bytes = _mm256_shuffle_epi8(RawVec(value), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
#endif
}

inline float widen(Fp16 value) { return _cvtsh_ss(value.bits); }
inline Fp16 to_fp16(float value) { return {uint16_t(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT))}; }

inline Vec splat(float value) { return INTRINSIC(set1_ps)(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return INTRINSIC(fmadd_ps)(a, b, c); }
inline Vec max(Vec a, Vec b) { return INTRINSIC(max_ps)(a, b); }
inline Vec min(Vec a, Vec b) { return INTRINSIC(min_ps)(a, b); }

inline IntVec load_pairs(const int8_t* from) { return IntVec(INTRINSIC(cvtepi8_epi16)(read_as<HalfVec>(from))); }

using Level = uint8_t;

#ifdef __AVX512VNNI__
constexpr bool kHasDotProduct = true;

inline void add_pair_products(IntVec inputs, IntVec weights, IntVec& sums) {
  sums = IntVec(_mm512_dpwssd_epi32(RawVec(sums), RawVec(inputs), RawVec(weights)));
}
inline void add_quad_products(IntVec inputs, IntVec levels, IntVec& sums) {
  sums = IntVec(_mm512_dpbusd_epi32(RawVec(sums), RawVec(levels), RawVec(inputs)));
}
inline IntVec finish_quad_sums(IntVec sums) { return sums; }
#else
constexpr bool kHasDotProduct = false;

// Without the empty asm, the compiler regroups the additions and runs out of registers.
inline void add_pair_products(IntVec inputs, IntVec weights, IntVec& sums) {
  sums += IntVec(INTRINSIC(madd_epi16)(RawVec(inputs), RawVec(weights)));
  asm("" : "+v"(sums));
}
inline void add_quad_products(IntVec inputs, IntVec levels, IntVec& sums) {
  sums = IntVec(INTRINSIC(add_epi16)(RawVec(sums), INTRINSIC(maddubs_epi16)(RawVec(levels), RawVec(inputs))));
  asm("" : "+v"(sums));
}
inline IntVec finish_quad_sums(IntVec sums) { return IntVec(INTRINSIC(madd_epi16)(RawVec(sums), INTRINSIC(set1_epi16)(1))); }
#endif

inline IntVec magnitudes(IntVec bytes) { return IntVec(INTRINSIC(abs_epi8)(RawVec(bytes))); }
inline IntVec times_signs(IntVec bytes, IntVec signs) {
#ifdef __AVX512F__
  return IntVec(_mm512_mask_sub_epi8(RawVec(bytes), _mm512_movepi8_mask(RawVec(signs)), RawVec{}, RawVec(bytes)));
#else
  return IntVec(_mm256_sign_epi8(RawVec(bytes), RawVec(signs)));
#endif
}

inline ByteVec look_up(const uint8_t* table, ByteVec indices) {
#ifdef __AVX512F__
  const RawVec repeated = _mm512_broadcast_i32x4(read_as<__m128i>(table));
#else
  const RawVec repeated = _mm256_broadcastsi128_si256(read_as<__m128i>(table));
#endif
  return ByteVec(INTRINSIC(shuffle_epi8)(repeated, RawVec(indices)));
}
inline void unzip(const Bf16* weights, ByteVec& low_bytes, ByteVec& high_bytes) {
  const RawVec first = read_as<RawVec>(weights), second = read_as<RawVec>(weights + 2 * kLanes), low = INTRINSIC(set1_epi16)(0xff);
  low_bytes = ByteVec(INTRINSIC(packus_epi16)(first & low, second & low));
  high_bytes = ByteVec(INTRINSIC(packus_epi16)(INTRINSIC(srli_epi16)(first, 8), INTRINSIC(srli_epi16)(second, 8)));
}
inline void zip(ByteVec low_bytes, ByteVec high_bytes, Bf16* weights) {
  write(weights, INTRINSIC(unpacklo_epi8)(RawVec(low_bytes), RawVec(high_bytes)));
  write(weights + 2 * kLanes, INTRINSIC(unpackhi_epi8)(RawVec(low_bytes), RawVec(high_bytes)));
}

inline void relax() { _mm_pause(); }
