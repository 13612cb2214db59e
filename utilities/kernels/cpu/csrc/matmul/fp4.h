// The matrix kernel for 4-bit floats, as in MXFP4. It is packed.h's, with each code turned into its level by a table.
#pragma once

#include "packed.h"

namespace fp4 {

// Twice each code's value, plus 12. quantization/formats.py has the same table.
alignas(16) constexpr uint8_t kLevels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct Levels : packed::Levels<4, 32> {
  static constexpr Index kQuadsPerSum = packed::Levels<5, 32>::kQuadsPerSum;  // a level needs five bits

  IntVec quad(Index index, Index column) const {
    return IntVec(look_up(kLevels, ByteVec(packed::Levels<4, 32>::quad(index, column))));
  }
};

using Kernel = packed::PackedKernel<4, 32, Levels>;

}  // namespace fp4
