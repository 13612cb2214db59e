// Repacks the levels that compressed-tensors, GPTQ and AWQ store, as `repack` does in quantization/grouping.py.
#pragma once

#include "levels.h"

namespace convert {

// GPTQ and AWQ store a matrix by input. This many outputs fill a cache line of AWQ's.
constexpr Index kOutputsPerRepack = 128;

// Copies the words of `count` outputs to rows[count, stride].
inline void gather_words(const PackedLevels& source, Index first, Index count, Index stride, uint32_t* __restrict rows) {
  constexpr Index kLineWords = kCacheLine / 4;
  const Index words = ceil_div(source.inputs * source.bits, 32), output_stride = source.output_stride, step = source.word_stride;
  const uint32_t* stored = source.words + first * output_stride;
  if (step == 1) {
    for (Index row = 0; row < count; ++row) std::copy_n(stored + row * output_stride, words, rows + row * stride);
    return;
  }
  for (Index begin = 0; begin < count; begin += kLineWords) {
    for (Index i = 0; i < words; ++i) {
      for (Index row = begin; row < std::min(begin + kLineWords, count); ++row) rows[row * stride + i] = stored[row * output_stride + i * step];
    }
  }
}

// The same for AWQ, whose words hold one input's nibbles for eight outputs: first the even ones, and then the odd ones.
inline void gather_awq_words(const PackedLevels& source, Index first, Index count, Index stride, uint32_t* __restrict rows) {
  constexpr Index kColumns = kOutputsPerRepack / 8;
  for (Index k = 0; k < source.inputs; k += 8) {
    uint32_t tile[8][kColumns] = {};
    for (Index i = 0; i < std::min<Index>(8, source.inputs - k); ++i) {
      std::copy_n(source.words + (k + i) * source.word_stride + first / 8, count / 8, tile[i]);
    }
    for (int output = 0; output < 8; ++output) {
      const int shift = output / 2 * 4 + output % 2 * 16;
      uint32_t words[kColumns] = {};
      for (int i = 0; i < 8; ++i) {
#pragma omp simd
        for (Index column = 0; column < kColumns; ++column) words[column] |= (tile[i][column] >> shift & 0xf) << 4 * i;
      }
      for (Index column = 0; column < count / 8; ++column) rows[(column * 8 + output) * stride + k / 8] = words[column];
    }
  }
}

// Gives each number of `bits` a byte of its own, eight at a time. It reads up to 7 bytes past them, and writes as many.
inline void unpack_bits(const char* stream, Index bits, Index count, uint8_t* __restrict out) {
  const uint64_t four = (uint64_t{1} << 4 * bits) - 1;
  const uint64_t two = ((uint64_t{1} << 2 * bits) - 1) * 0x0000000100000001, one = ((uint64_t{1} << bits) - 1) * 0x0001000100010001;
  for (Index i = 0; i < ceil_div(count, 8); ++i) std::memcpy(out + 8 * i, stream + i * bits, 8);
  for (Index i = 0; i < ceil_div(count, 8); ++i) {  // apart from the loop above, so that it can be vectorized
    uint64_t numbers = read_as<uint64_t>(out + 8 * i);
    numbers = (numbers & four) | (numbers >> 4 * bits & four) << 32;
    numbers = (numbers & two) | (numbers >> 2 * bits & two) << 16;
    numbers = (numbers & one) | (numbers >> bits & one) << 8;
    std::memcpy(out + 8 * i, &numbers, 8);
  }
}

inline void repack_levels(const PackedLevels& source, const Quantized& matrix, Index threads) {
  const Index inputs = source.inputs, depth = matrix.depth;
  // There is room to read past a row's end, and the rows do not compete for the same sets of the cache.
  const Index stride = ceil_div(inputs * source.bits, 32) + kCacheLine / 4;
  const uint8_t zero = matrix.bits == 8 ? 1 << (source.bits - 1) : 0;
  const bool is_by_output = !source.is_awq && source.word_stride == 1;
  for_each_run(matrix.outputs, is_by_output ? kOutputsPerRun : kOutputsPerRepack, threads, [&](Index first, Index count) {
    std::vector<uint32_t> rows(count * stride);
    std::vector<uint8_t> stored(depth), arranged(depth);
    (source.is_awq ? gather_awq_words : gather_words)(source, first, count, stride, rows.data());
    const int32_t* const order = source.input_order;
    uint8_t *const levels = stored.data(), *const in_order = arranged.data();
    for (Index row = 0; row < count; ++row) {
      unpack_bits(reinterpret_cast<const char*>(&rows[row * stride]), source.bits, inputs, levels);
      if (zero) std::transform(levels, levels + inputs, levels, [zero](uint8_t level) { return level - zero; });
      std::fill(levels + inputs, levels + depth, 0);
      if (order) std::transform(order, order + depth, in_order, [levels](int32_t input) { return input < 0 ? 0 : levels[input]; });
      store_levels(matrix, first + row, order ? in_order : levels);
    }
  });
}

}  // namespace convert
