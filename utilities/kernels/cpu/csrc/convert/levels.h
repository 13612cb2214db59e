// What the conversions at load share. Each writes a `Quantized` matrix, with the bits that quantization/ gets in torch.
//
// They work on one output at a time, with a byte for each level, and then pack those.
#pragma once

#include <vector>

#include "../simd.h"

namespace convert {

template <Index kBits, Index kGroup>
void pack_groups(const uint8_t* __restrict levels, Index depth, int32_t* __restrict words) {
  constexpr Index kQuads = kGroup / 4, kHighBits = kBits - 4;
  constexpr uint32_t kNibbles = 0x0f0f0f0f, kHighMask = 0x01010101 * ((1 << kHighBits) - 1);
  for (const uint8_t* end = levels + depth; levels < end; levels += kGroup) {
    const auto quad = [&](Index index) { return read_as<uint32_t>(levels + 4 * index); };
    for (Index i = 0; i < kQuads / 2; ++i) *words++ = (quad(i) & kNibbles) | (quad(kQuads / 2 + i) & kNibbles) << 4;
    if constexpr (kHighBits > 0) {
      uint32_t high = 0;
      for (Index i = 0; i < kQuads; ++i) high |= (quad(i) >> 4 & kHighMask) << i * kHighBits;
      *words++ = high;
    }
  }
}

// Stores one output's `depth` levels. `pack_levels`, in quantization/formats.py, describes the words.
inline void store_levels(const Quantized& matrix, Index output, const uint8_t* levels) {
  const Index bits = matrix.bits, depth = matrix.depth;
  int32_t* words = matrix.levels + output * depth * bits / 32;
  if (bits == 8) std::memcpy(words, levels, depth);
  else if (bits == 6) pack_groups<6, 16>(levels, depth, words);
  else if (bits == 5) pack_groups<5, 32>(levels, depth, words);
  else if (matrix.group_depth == 16) pack_groups<4, 16>(levels, depth, words);
  else pack_groups<4, 32>(levels, depth, words);
}

// Calls `body(first, count)` for each run of outputs, on all the threads.
template <class Body>
void for_each_run(Index outputs, Index run, Index threads, Body body) {
#pragma omp parallel for schedule(guided) num_threads(threads) if (outputs > run)
  for (Index first = 0; first < outputs; first += run) body(first, std::min(run, outputs - first));
}

constexpr Index kOutputsPerRun = 32;

}  // namespace convert
