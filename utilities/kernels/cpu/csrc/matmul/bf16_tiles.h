// Teaches multiply.h's tiles to multiply by bf16 weights, with the best vector instructions that the build has.
//
// Those instructions multiply a few neighbouring inputs at once, so a step of the panel has a run of that many weights
// for each output. The rows are then in bf16 too, two to a float. The sums are always in fp32.
#pragma once

#include "multiply.h"

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasBf16Products = true;
#else
constexpr bool kHasBf16Products = false;
#endif

struct __attribute__((may_alias)) Bf16Run {
#ifdef __aarch64__
  static constexpr Index kLength = 4;
#else
  static constexpr Index kLength = 2;
#endif
  Bf16 weights[kLength];
};

// Rounds to the nearest bf16, with ties to even.
inline void round_to_bf16(const float* values, Index count, Bf16* __restrict out) {
  constexpr uint16_t kNan = 0x7fc0;
  for (Index i = 0; i < count; ++i) {
    const uint32_t bits = read_as<uint32_t>(values + i);
    out[i].bits = std::isnan(values[i]) ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

#if defined(__AVX512BF16__)

template <>
struct Arithmetic<Bf16Run> {
  static constexpr Index kParts = 1;
  static Vec load_part(const Bf16Run* from, Index) { return read_as<Vec>(from); }
  static Vec add_products(Vec inputs, Vec weights, Vec sums) { return _mm512_dpbf16_ps(sums, __m512bh(inputs), __m512bh(weights)); }
};

#elif defined(__x86_64__)

// Multiplies in fp32, by rows in fp32. One instruction widens either weight of each pair.
template <>
struct Arithmetic<Bf16Run> {
  static constexpr Index kParts = 2;
  static Vec load_part(const Bf16Run* from, Index part) {
    const IntVec pairs = read_as<IntVec>(from);
    return Vec(part == 0 ? pairs << 16 : pairs & ~0xffff);
  }
  static Vec add_products(Vec inputs, Vec weights, Vec sums) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));  // g++'s own choice of form spills the sums
    return sums;
  }
};

#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)

// BFMMLA multiplies two rows by two outputs, so a vector of sums is [2 rows, 2 outputs]. An odd row is paired with itself.
template <Index kRows>
struct Tile<Bf16Run, kRows> {
  static constexpr Index kMaxRows = 6, kPairs = ceil_div(kRows, 2), kVecs = kPairs == 1 ? 16 : 8;

  static void multiply(const Product<Bf16Run>& product, Index first_row, const char* prefetch, Index prefetch_step) {
    if constexpr (kRows > kMaxRows) {
      Tile<Bf16Run, kMaxRows>::multiply(product, first_row, prefetch, prefetch_step);
      Tile<Bf16Run, kRows - kMaxRows>::multiply(product, first_row + kMaxRows, prefetch, 0);
    } else {
      for (Index column = 0; column < kPanelWidth; column += 2 * kVecs) {
        const Index share = prefetch_step * 2 * kVecs / kPanelWidth;
        multiply_columns(product, first_row, column, prefetch, share);
        prefetch += share * product.depth;
      }
    }
  }

  static void multiply_columns(const Product<Bf16Run>& product, Index first_row, Index column, const char* prefetch, Index prefetch_step) {
    const Index left_stride = product.left_stride, sums_stride = product.sums_stride, depth = product.depth;
    const float* left = product.left + first_row * left_stride;
    const Bf16Run* panel = product.panel + column;
    float* out = product.sums + first_row * sums_stride + column;
    const auto load_pair = [](const float* rows, Index stride, Index pair) {
      return vcombine_f32(vld1_f32(rows + 2 * pair * stride), vld1_f32(rows + std::min(2 * pair + 1, kRows - 1) * stride));
    };

    Vec sums[kPairs * kVecs] = {};
    if (product.resume) {
#pragma GCC unroll 24
      for (Index i = 0; i < kPairs * kVecs; ++i) sums[i] = load_pair(out + i % kVecs * 2, sums_stride, i / kVecs);
    }
    for (Index k = 0; k < depth; ++k, panel += kPanelWidth, prefetch += prefetch_step) {
      __builtin_prefetch(prefetch);
      Vec inputs[kPairs];
#pragma GCC unroll 3
      for (Index pair = 0; pair < kPairs; ++pair) inputs[pair] = load_pair(left + 2 * k, left_stride, pair);
#pragma GCC unroll 16
      for (Index v = 0; v < kVecs; ++v) {
        const auto weights = read_as<bfloat16x8_t>(panel + 2 * v);
#pragma GCC unroll 3
        for (Index pair = 0; pair < kPairs; ++pair) {
          sums[pair * kVecs + v] = vbfmmlaq_f32(sums[pair * kVecs + v], vreinterpretq_bf16_f32(inputs[pair]), weights);
        }
        asm volatile("" : "+r"(panel));  // or g++ loads all of a step's weights first, and spills the sums
      }
    }
#pragma GCC unroll 24
    for (Index i = 0; i < kPairs * kVecs; ++i) {
      const Index row = i / kVecs * 2;
      vst1_f32(out + row * sums_stride + i % kVecs * 2, vget_low_f32(sums[i]));
      if (row + 1 < kRows) vst1_f32(out + (row + 1) * sums_stride + i % kVecs * 2, vget_high_f32(sums[i]));
    }
  }
};

#endif
