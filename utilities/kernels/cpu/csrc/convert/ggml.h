// Reads the blocks of GGUF's quantized types, as quantization/ggml.py does.
#pragma once

#include <utility>

#include "levels.h"

namespace convert {

constexpr Index kNvfp4Depth = 64;  // one of its blocks is four of ours

// Reads one block's fields, in the order in which they are stored, into their places in the matrix.
class BlockReader {
 public:
  BlockReader(const uint8_t* data, const Quantized& matrix, Index block, uint8_t* levels)
      : data_(data), matrix_(matrix), block_(block), levels_(levels) {}

  // `levels` must start as zeros. It returns where the next block is.
  [[gnu::always_inline]] const uint8_t* read(GgmlType type) {
    switch (type) {
      case GgmlType::q8_0: scale(), low_bits<8, 32, 32>(); break;
      case GgmlType::q4_0: scale(), low_bits<4, 16, 32>(); break;
      case GgmlType::q4_1: scale(), lowest(), low_bits<4, 16, 32>(); break;
      case GgmlType::q5_0: scale(), fifth_bits(), low_bits<4, 16, 32>(); break;
      case GgmlType::q5_1: scale(), lowest(), fifth_bits(), low_bits<4, 16, 32>(); break;
      case GgmlType::q2_k: q2_factors(), low_bits<2, 32>(), scale(), minimum(); break;
      case GgmlType::q3_k: planes<1, 32>(levels_, 2), low_bits<2, 32>(), q3_factors(), scale(); break;
      case GgmlType::q4_k: scale(), minimum(), q4_factors(), low_bits<4, 32>(); break;
      case GgmlType::q5_k: scale(), minimum(), q4_factors(), planes<1, 32>(levels_, 4), low_bits<4, 32>(); break;
      case GgmlType::q6_k: low_bits<4, 64>(), planes<2, 32>(levels_, 4), q6_factors(), scale(); break;
      case GgmlType::iq4_nl: scale(), low_bits<4, 16, 32>(); break;
      case GgmlType::iq4_xs: scale(), iq4_factors(), low_bits<4, 16>(); break;
      case GgmlType::mxfp4: exponent(), low_bits<4, 16, 32>(); break;
      case GgmlType::nvfp4: fp8_scales(), low_bits<4, 8, kNvfp4Depth>(); break;
    }
    return data_;
  }

 private:
  const uint8_t* take(Index bytes) { return std::exchange(data_, data_ + bytes); }

  // Adds kBits to each of kCount numbers, from bit `place` up. They are in ggml's usual order: from each run of bytes,
  // the lowest kBits of every byte, then the next, and so on.
  template <Index kBits, Index kRun, Index kCount = kMaxBlockDepth>
  [[gnu::always_inline]] void planes(uint8_t* numbers, int place) {
    constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1);
    for (const uint8_t* end = numbers + kCount; numbers < end;) {
      uint32_t run[kRun / 4], plane[kRun / 4];
      std::memcpy(run, take(kRun), kRun);
      for (int shift = 0; shift < 8; shift += kBits, numbers += kRun) {
        std::memcpy(plane, numbers, kRun);
#pragma omp simd
        for (Index i = 0; i < kRun / 4; ++i) plane[i] |= (run[i] >> shift & kMask) << place;
        std::memcpy(numbers, plane, kRun);
      }
    }
  }

  template <Index kBits, Index kRun, Index kCount = kMaxBlockDepth>
  [[gnu::always_inline]] void low_bits() {
    planes<kBits, kRun, kCount>(levels_, 0);
  }

  void fifth_bits() {
    const uint32_t bits = read_as<uint32_t>(take(4));
    // The product moves each of four bits to the bottom of a byte of its own.
    for (Index i = 0; i < 32; i += 4) {
      const uint32_t quad = ((bits >> i & 0xf) * 0x00204081 & 0x01010101) << 4;
      std::memcpy(levels_ + i, &quad, sizeof quad);
    }
  }

  void scale() { matrix_.scales[block_] = read_as<Fp16>(take(2)); }
  void minimum() { matrix_.mins[block_] = read_as<Fp16>(take(2)); }
  void lowest() { matrix_.mins[block_].bits = read_as<uint16_t>(take(2)) ^ 0x8000; }  // which is the minimum, negated

  void q2_factors() {
    const uint8_t* factors = take(16);
    int8_t *scales = matrix_.group_scales + block_ * 16, *mins = matrix_.group_mins + block_ * 16;
    for (Index i = 0; i < 16; ++i) scales[i] = factors[i] & 0xf, mins[i] = factors[i] >> 4;
  }

  void q3_factors() {
    uint8_t factors[16] = {};
    planes<4, 8, 16>(factors, 0), planes<2, 4, 16>(factors, 4);
    int8_t* scales = matrix_.group_scales + block_ * 16;
    for (Index i = 0; i < 16; ++i) scales[i] = factors[i] - 32;
  }

  // Sixteen factors of 6 bits take 12 bytes. The last four groups borrow their top bits from the first four's bytes.
  void q4_factors() {
    const uint32_t scales = read_as<uint32_t>(take(4)), mins = read_as<uint32_t>(take(4)), last = read_as<uint32_t>(take(4));
    const auto store_eight = [](int8_t* to, uint32_t first, uint32_t nibbles) {
      const uint32_t factors[] = {first & 0x3f3f3f3f, (nibbles & 0x0f0f0f0f) | (first >> 2 & 0x30303030)};
      std::memcpy(to, factors, sizeof factors);
    };
    store_eight(matrix_.group_scales + block_ * 8, scales, last);
    store_eight(matrix_.group_mins + block_ * 8, mins, last >> 4);
  }

  void q6_factors() { std::memcpy(matrix_.group_scales + block_ * 16, take(16), 16); }

  void iq4_factors() {
    const uint32_t high = read_as<uint16_t>(take(2)), low = read_as<uint32_t>(take(4));
    for (Index i = 0; i < 8; ++i) matrix_.group_scales[block_ * 8 + i] = int((low >> 4 * i & 0xf) | (high >> 2 * i & 3) << 4) - 32;
  }

  // Both of these halve the scale, since a level is twice its 4-bit float.
  void exponent() { matrix_.scales[block_] = to_fp16(std::ldexp(0.5f, *take(1) - 127)); }
  void fp8_scales() {
    for (Index i = 0; i < 4; ++i) {
      const uint8_t byte = *take(1);
      const Fp16 shifted{uint16_t((byte & 0x7f) << 7)};  // as an fp16, it is 256 times too small
      matrix_.scales[block_ * 4 + i] = to_fp16(byte == 0x7f ? 0 : widen(shifted) * 128);
    }
  }

  const uint8_t* data_;
  const Quantized& matrix_;
  Index block_;
  uint8_t* levels_;
};

inline void read_ggml_blocks(const GgmlBlocks& source, const Quantized& matrix, Index threads) {
  const Index size = source.type == GgmlType::nvfp4 ? kNvfp4Depth : matrix.block_depth, blocks = matrix.depth / size;
  for_each_run(matrix.outputs, kOutputsPerRun, threads, [&](Index first, Index count) {
    std::vector<uint8_t> levels;
    for (Index output = first; output < first + count; ++output) {
      levels.assign(matrix.depth, 0);
      const auto* data = reinterpret_cast<const uint8_t*>(source.rows.data + output * source.rows.row_bytes);
      for (Index i = 0; i < blocks; ++i) data = BlockReader(data, matrix, output * blocks + i, &levels[i * size]).read(source.type);
      store_levels(matrix, output, levels.data());
    }
  });
}

}  // namespace convert
