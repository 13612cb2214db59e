// Rounds floating-point weights to levels. It follows quantization/rounding.py, operation for operation.
#pragma once

#include <limits>

#include "../matmul/packed.h"
#include "levels.h"

namespace convert {

constexpr float kMinScale = 0x1p-24f;

// A NaN passes through this, so a damaged weight reaches its block's scale, and from there the logits.
inline Fp16 stored_scale(float scale) { return to_fp16(std::max(scale, kMinScale)); }

// Returns the nearest integers within the bounds.
inline Vec nearest_steps(Vec scaled, float lowest, float highest) {
  return min(splat(highest), max(splat(lowest), scaled + kRounder - kRounder));
}

inline void store_bytes(uint8_t* to, Vec integers) { store_low_bytes(reinterpret_cast<int8_t*>(to), IntVec(integers + kRounder)); }

// A block's sum, added in the order of torch's `sum` on x86, so that a fitted scale has the same bits as there.
struct BlockSum {
  static constexpr Index kWidth = 32, kVecs = kWidth / kLanes;

  Vec parts[kVecs] = {};

  float total() const {
    using Eight = float __attribute__((vector_size(32)));
    Eight eights[kWidth / 8];
    std::memcpy(eights, parts, sizeof eights);
    const Eight lanes = eights[0] + eights[1] + eights[2] + eights[3];
    return lanes[0] + lanes[1] + lanes[2] + lanes[3] + lanes[4] + lanes[5] + lanes[6] + lanes[7];
  }
};

inline void round_to_int8(const Quantized& matrix, Index output, const float* weights, uint8_t* levels) {
  const Index size = matrix.block_depth, blocks = matrix.depth / size;
  Fp16* scales = matrix.scales + output * blocks;
  for (Index block = 0; block < blocks; ++block) scales[block] = stored_scale(packed::peak_of(weights + block * size, size) / INT8_MAX);
  for (Index block = 0; block < blocks; ++block) {
    const float scale = widen(scales[block]);
    for (Index k = block * size; k < (block + 1) * size; k += kLanes) {
      store_bytes(levels + k, nearest_steps(load(weights + k) / scale, -INT8_MAX, INT8_MAX));
    }
  }
}

// Each stage is a loop of its own, so that the processor can work on several blocks while one waits for a division.
inline void round_with_zeros(const Quantized& matrix, Index output, const float* weights, const float* importance,
                             uint8_t* levels) {
  const Index size = matrix.block_depth, blocks = matrix.depth / size;
  const float max_level = (1 << matrix.bits) - 1;
  Fp16* scales = matrix.scales + output * blocks;
  int8_t* zeros = matrix.zeros + output * blocks;
  std::vector<float> spanning_scales(blocks);

  for (Index block = 0; block < blocks; ++block) {
    Vec depths{}, heights{};  // below and above zero
    for (Index k = block * size; k < (block + 1) * size; k += kLanes) {
      depths = max(-load(weights + k), depths), heights = max(load(weights + k), heights);
    }
    const float depth = max_of(depths), scale = std::max((max_of(heights) + depth) / max_level, kMinScale);
    const float shifted = depth / scale + kRounder;  // the low bits of which are the integer
    spanning_scales[block] = scale, zeros[block] = int8_t(read_as<int32_t>(&shifted));
  }

  for (Index block = 0; block < blocks; ++block) {
    const float factor = 1 / spanning_scales[block], zero = zeros[block];
    BlockSum correlations, energies;
    for (Index first = block * size; first < (block + 1) * size; first += BlockSum::kWidth) {
#pragma GCC unroll 8
      for (Index v = 0; v < BlockSum::kVecs; ++v) {
        const Vec values = load(weights + first + v * kLanes), steps = nearest_steps(values * factor, -zero, max_level - zero);
        const Vec weighted = steps * load(importance + first + v * kLanes);
        correlations.parts[v] += weighted * values, energies.parts[v] += weighted * steps;
      }
    }
    const float energy = energies.total();
    scales[block] = stored_scale(energy == 0 ? spanning_scales[block] : correlations.total() / energy);
  }

  for (Index block = 0; block < blocks; ++block) {
    const float factor = 1 / widen(scales[block]), zero = zeros[block];
    for (Index k = block * size; k < (block + 1) * size; k += kLanes) {
      store_bytes(levels + k, nearest_steps(load(weights + k) * factor, -zero, max_level - zero) + zero);
    }
  }
}

template <class Weight>
void widen_row(const char* row, Index count, float* out) {
  const auto* weights = reinterpret_cast<const Weight*>(row);
  Index k = 0;
  for (; k + kLanes <= count; k += kLanes) store(out + k, load(weights + k));
  for (; k < count; ++k) out[k] = widen(weights[k]);
}

inline void round_weights(const FloatWeights& source, const Quantized& matrix, Index threads) {
  const auto widen_weights = source.element == Element::fp32   ? widen_row<float>
                             : source.element == Element::fp16 ? widen_row<Fp16>
                                                               : widen_row<Bf16>;
  for_each_run(matrix.outputs, kOutputsPerRun, threads, [&](Index first, Index count) {
    std::vector<float> weights(matrix.depth);  // zeros fill the last block
    std::vector<uint8_t> levels(matrix.depth);
    for (Index output = first; output < first + count; ++output) {
      widen_weights(source.rows.data + output * source.rows.row_bytes, source.inputs, weights.data());
      if (matrix.zeros) round_with_zeros(matrix, output, weights.data(), source.importance, levels.data());
      else round_to_int8(matrix, output, weights.data(), levels.data());
      store_levels(matrix, output, levels.data());
    }
  });
}

// Magnitudes order as their bits do. A NaN wins.
template <class Bits>
void find_peaks(const FloatWeights& source, Index rows, Bits* peaks, Index threads) {
  for_each_run(rows, kOutputsPerRun, threads, [&](Index first, Index count) {
    for (Index row = first; row < first + count; ++row) {
      const auto* bits = reinterpret_cast<const Bits*>(source.rows.data + row * source.rows.row_bytes);
      Bits peak = 0;
      for (Index k = 0; k < source.inputs; ++k) peak = std::max<Bits>(peak, bits[k] & std::numeric_limits<Bits>::max());
      peaks[row] = peak;
    }
  });
}

}  // namespace convert
