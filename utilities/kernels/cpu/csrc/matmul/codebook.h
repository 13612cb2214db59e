// The levels of 4-bit codes, as in MXFP4, NVFP4 and IQ4, for packed.h's kernel. A byte shuffle looks each one up.
#pragma once

#include "packed.h"

namespace codebook {

using Table = std::array<int, 16>;

// By `Codebook`. quantization/formats.py has the same tables.
constexpr Table kTables[] = {
    {},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
};

constexpr std::array<uint8_t, 16> to_bytes(const Table& table, int bias) {
  std::array<uint8_t, 16> bytes{};
  for (Index code = 0; code < 16; ++code) bytes[code] = table[code] + bias;
  return bytes;
}

template <Codebook kCodebook, Index kGroup>
struct Levels : packed::Levels<4, kGroup> {
  using Codes = packed::Levels<4, kGroup>;
  static constexpr Table kTable = kTables[Index(kCodebook)];
  static constexpr int kLowest = *std::min_element(kTable.begin(), kTable.end());
  static constexpr int kHighest = *std::max_element(kTable.begin(), kTable.end());

  // Levels are counted from the lowest, unless that would overflow the 16-bit sums of a processor with no dot product.
  static constexpr bool kIsNarrow = kHighest - kLowest < 32;
  static constexpr bool kIsSigned = std::is_signed_v<::Level> || !(kIsNarrow || kHasDotProduct);
  using Level = std::conditional_t<kIsSigned, int8_t, uint8_t>;
  static constexpr int32_t kBias = kIsSigned ? 0 : -kLowest;
  static constexpr Index kQuadsPerSum = kHasDotProduct ? Codes::kQuads : kIsNarrow ? 4 : 1;
  alignas(16) static constexpr auto kBytes = to_bytes(kTable, kBias);

  IntVec quad(Index index, Index column) const { return IntVec(look_up(kBytes.data(), ByteVec(Codes::quad(index, column)))); }
};

}  // namespace codebook
