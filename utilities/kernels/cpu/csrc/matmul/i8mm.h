// The integer kernels on Arm's i8mm. One instruction multiplies two rows by two outputs over eight steps of depth.
//
// That is twice a dot product's work. Integer sums are exact, and they are scaled as in packed.h and integer.h, so these
// kernels give the same bits as those.
//
// A vector of sums holds a square: the upper row's two outputs, and then the lower row's. A tile keeps a group of its
// rows' inputs in registers while that group's weights stream past.
#pragma once

#include <vector>

#include "integer.h"
#include "packed.h"

namespace i8mm {

constexpr Index kSquares = kPanelWidth / 2;  // across a panel
constexpr Index kOctet = 8;

// Some rows of inputs, taken in pairs. An odd one out is paired with itself.
struct RowPairs {
  const float* first;
  Index stride, rows;

  Index count() const { return ceil_div(rows, 2); }
  const float* upper(Index pair) const { return first + 2 * pair * stride; }
  const float* lower(Index pair) const { return first + std::min(2 * pair + 1, rows - 1) * stride; }
  RowPairs from(Index pair, Index floats) const { return {upper(pair) + floats, stride, rows - 2 * pair}; }
};

// Loads `count` octets of each of two rows, side by side.
[[gnu::always_inline]] inline void load_octets(const void* upper, const void* lower, Index count, int8x16_t* out) {
#pragma GCC unroll 4
  for (Index i = 0; i < count; i += 2) {
    const auto a = read_as<int64x2_t>(static_cast<const char*>(upper) + i * kOctet);
    const auto b = read_as<int64x2_t>(static_cast<const char*>(lower) + i * kOctet);
    out[i] = int8x16_t(vzip1q_s64(a, b)), out[i + 1] = int8x16_t(vzip2q_s64(a, b));
  }
}

// Give each lane of a square its row's number, or its output's, from the first or the second half of four outputs.
inline Vec by_row(float upper, float lower) { return vcombine_f32(vdup_n_f32(upper), vdup_n_f32(lower)); }
inline Vec by_output(Vec four, Index half) { return Vec(half ? vdupq_laneq_f64(float64x2_t(four), 1) : vdupq_laneq_f64(float64x2_t(four), 0)); }

// Returns zeros for [pairs, kSquares] squares.
inline Vec* new_squares(Index pairs) {
  thread_local std::vector<Vec> squares;
  squares.assign(pairs * kSquares, Vec{});
  return squares.data();
}

inline void store_rows(const Vec* squares, Index rows, float* sums) {
  for (Index row = 0; row < rows; ++row) {
    const float* halves = reinterpret_cast<const float*>(squares + row / 2 * kSquares) + row % 2 * 2;
    for (Index i = 0; i < kSquares; ++i) vst1_f32(sums + row * kPanelWidth + 2 * i, vld1_f32(halves + i * kLanes));
  }
}

// One group of a panel of packed.h's, with a byte for each level, arranged by square.
template <Index kDepth>
struct Unpacked {
  struct {
    int8x16_t octets[kDepth / kOctet];
    Vec scale, origin, offset;
  } squares[kSquares];
};

template <class L>
void unpack_block(const packed::BlockLayout& layout, const char* block, Unpacked<L::kDepth>* __restrict out) {
  for (Index group = 0; group < layout.groups; ++group) {
    const L& levels = packed::field_at<L>(block, layout.levels)[group];
    const packed::Scales scales = packed::decode_scales(layout, block, group);
#pragma GCC unroll 16
    for (Index i = 0; i < kSquares; ++i) {
      auto& square = out[group].squares[i];
      const Index v = i / 2, half = i % 2;
      square.scale = by_output(scales.scale[v], half), square.origin = by_output(scales.origin[v], half);
      square.offset = by_output(scales.offset[v], half);
#pragma GCC unroll 4
      for (Index octet = 0; octet < L::kDepth / kOctet; ++octet) {
        const IntVec first = levels.quad(2 * octet, v * kLanes), second = levels.quad(2 * octet + 1, v * kLanes);
        square.octets[octet] = int8x16_t(half ? vzip2q_s32(first, second) : vzip1q_s32(first, second));
      }
    }
  }
}

// sums[kPairs, kSquares] += one group of each row @ that group of a panel, as in `packed::add_group`.
template <Index kDepth, Index kPairs, bool kEndsSpan>
void add_group(const RowPairs& rows, const Unpacked<kDepth>& group, Vec* __restrict sums) {
  constexpr Index kOctets = kDepth / kOctet;
  int8x16_t values[kPairs][kOctets];
  Vec input_scales[kPairs], negated_sums[kPairs];
#pragma GCC unroll 4
  for (Index pair = 0; pair < kPairs; ++pair) {
    const auto& upper = *reinterpret_cast<const packed::Inputs<kDepth>*>(rows.upper(pair));
    const auto& lower = *reinterpret_cast<const packed::Inputs<kDepth>*>(rows.lower(pair));
    load_octets(upper.values, lower.values, kOctets, values[pair]);
    input_scales[pair] = by_row(upper.scale, lower.scale), negated_sums[pair] = by_row(upper.negated_sum, lower.negated_sum);
  }
#pragma GCC unroll 1
  for (const auto& square : group.squares) {
#pragma GCC unroll 4
    for (Index pair = 0; pair < kPairs; ++pair) {
      IntVec dots = IntVec{} + packed::kRounderBits;
#pragma GCC unroll 4
      for (Index i = 0; i < kOctets; ++i) dots = vmmlaq_s32(dots, values[pair][i], square.octets[i]);
      const Vec sum = fma(fma(Vec(dots), square.scale, square.origin), input_scales[pair], sums[pair * kSquares]);
      sums[pair * kSquares] = kEndsSpan ? fma(square.offset, negated_sums[pair], sum) : sum;
    }
    ++sums;
  }
}

// Its panels and its lone row are packed.h's. A lone row waits for memory, and would waste half of each instruction.
template <Index kBits, Index kGroup, class L = packed::Levels<kBits, kGroup>>
struct PackedKernel : packed::PackedKernel<kBits, kGroup, L> {
  void multiply(const Matrix& matrix, Index panel, const float* rounded, Index stride, Index rows, float* sums) const override {
    constexpr Index kTilePairs = 3;
    static constexpr decltype(&add_group<kGroup, 1, false>) kTiles[kTilePairs][2] = {
        {add_group<kGroup, 1, false>, add_group<kGroup, 1, true>},
        {add_group<kGroup, 2, false>, add_group<kGroup, 2, true>},
        {add_group<kGroup, 3, false>, add_group<kGroup, 3, true>},
    };
    const packed::BlockLayout layout = packed::layout_of<L>(matrix.format);
    const RowPairs pairs{rounded, stride, rows};
    const Index prefetch_step = ceil_div(layout.bytes, layout.groups * ceil_div(pairs.count(), kTilePairs));
    const char* block = panel_of(matrix, panel);
    Unpacked<kGroup> groups[kMaxBlockDepth / kGroup];
    Vec* const squares = new_squares(pairs.count());
    for (Index k = 0; k < matrix.depth; k += kMaxBlockDepth) {
      const Index count = std::min(kMaxBlockDepth, matrix.depth - k) / kGroup;
      for (Index i = 0; i < count; i += layout.groups, block += layout.bytes) unpack_block<L>(layout, block, groups + i);
      const char* prefetch = block;
      for (Index pair = 0; pair < pairs.count(); pair += kTilePairs) {
        const auto& tile = kTiles[std::min(kTilePairs, pairs.count() - pair) - 1];
        for (Index i = 0; i < count; ++i, prefetch += prefetch_step) {
          for (Index line = 0; line < prefetch_step; line += kCacheLine) __builtin_prefetch(prefetch + line);
          tile[layout.ends_span(i)](pairs.from(pair, (k / kGroup + i) * packed::kInputFloats<L>), groups[i], squares + pair * kSquares);
        }
      }
    }
    store_rows(squares, rows, sums);
  }
};

// A panel for int16 inputs is a run of these.
struct OctetGroup {
  int8_t values[kGroupDepth / kOctet][kPanelWidth][kOctet];
  Fp16 scales[kPanelWidth];
};

// One group of a row's int16, each cut in two: input = 256 * high + low.
struct __attribute__((may_alias)) SplitInputs {
  int8_t high[kGroupDepth];
  uint8_t low[kGroupDepth];
};

constexpr Index kSplitFloats = sizeof(SplitInputs) / sizeof(float);

// sums[kPairs, kSquares] += one group of each row @ that group of a panel
template <Index kPairs>
void add_split_group(const RowPairs& rows, const OctetGroup& group, Vec* __restrict sums) {
  constexpr Index kOctets = kGroupDepth / kOctet;
  int8x16_t bytes[kPairs][2 * kOctets];  // the high ones, and then the low ones
#pragma GCC unroll 2
  for (Index pair = 0; pair < kPairs; ++pair) load_octets(rows.upper(pair), rows.lower(pair), 2 * kOctets, bytes[pair]);
#pragma GCC unroll 1
  for (Index column = 0; column < kPanelWidth; column += kLanes) {
    const Vec scales = load(group.scales + column);
#pragma GCC unroll 2
    for (Index half = 0; half < 2; ++half, ++sums) {
      const auto weights = [&](Index octet) { return vld1q_s8(group.values[octet][column + 2 * half]); };
#pragma GCC unroll 2
      for (Index pair = 0; pair < kPairs; ++pair) {
        IntVec dots{};
#pragma GCC unroll 4
        for (Index i = 0; i < kOctets; ++i) dots = vmmlaq_s32(dots, bytes[pair][i], weights(i));
        dots <<= 8;
#pragma GCC unroll 4
        for (Index i = 0; i < kOctets; ++i) dots = vusmmlaq_s32(dots, uint8x16_t(bytes[pair][kOctets + i]), weights(i));
        sums[pair * kSquares] = fma(__builtin_convertvector(dots, Vec), by_output(scales, half), sums[pair * kSquares]);
      }
    }
  }
}

// NEON multiplies only four int16 at a time. Two passes over bytes take a quarter of those instructions.
struct Int8Kernel : ::Int8Kernel {
  static_assert(sizeof(OctetGroup) == sizeof(Int8Group));

  void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const override {
    auto* groups = reinterpret_cast<OctetGroup*>(out);
    for (Index i = 0; i < matrix.depth / kGroupDepth; ++i) {
      transpose<int64_t>(weights.values, panel, i * kGroupDepth / kOctet, kGroupDepth / kOctet, groups[i].values);
      transpose<Fp16>(weights.scales, panel, i, 1, groups[i].scales);
    }
  }

  void round_row(const Matrix& matrix, const float* row, float* rounded) const override {
    ::Int8Kernel::round_row(matrix, row, rounded);
    auto* groups = reinterpret_cast<SplitInputs*>(rounded);
    for (Index i = 0; i < matrix.depth / kGroupDepth; ++i) {
      const auto whole = read_as<std::array<int16_t, kGroupDepth>>(groups + i);
      for (Index k = 0; k < kGroupDepth; ++k) groups[i].high[k] = whole[k] >> 8, groups[i].low[k] = whole[k] & 0xff;
    }
  }

  void multiply(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums) const override {
    constexpr Index kTilePairs = 2, kPass = 8;
    const RowPairs pairs{left, stride, rows};
    const Index count = matrix.depth / kGroupDepth, prefetch_step = ceil_div(sizeof(OctetGroup), ceil_div(pairs.count(), kTilePairs));
    const OctetGroup* groups = panel_of<OctetGroup>(matrix, panel);
    Vec* const squares = new_squares(pairs.count());
    for (Index begin = 0; begin < count; begin += kPass) {
      const Index end = std::min(begin + kPass, count);
      const char* prefetch = reinterpret_cast<const char*>(groups + end);
      for (Index pair = 0; pair < pairs.count(); pair += kTilePairs) {
        const auto tile = pair + 1 < pairs.count() ? add_split_group<2> : add_split_group<1>;
        for (Index i = begin; i < end; ++i, prefetch += prefetch_step) {
          for (Index line = 0; line < prefetch_step; line += kCacheLine) __builtin_prefetch(prefetch + line);
          tile(pairs.from(pair, i * kSplitFloats), groups[i], squares + pair * kSquares);
        }
      }
    }
    store_rows(squares, rows, sums);
    for (Index row = 0; row < rows; ++row) scale_back(matrix, left + row * stride, kPanelWidth, sums + row * kPanelWidth);
  }

  void multiply_lone_row(const Matrix& matrix, Index first_panel, const float* row, float* sums) const override {
    const Index count = matrix.depth / kGroupDepth;
    const OctetGroup* panels = panel_of<OctetGroup>(matrix, first_panel);
    Vec squares[kTaskPanels][kSquares] = {};
    for (Index i = 0; i < count; ++i) {
      const char* ahead = ahead_of(panels + i + 1, panels, matrix.panel_bytes);
      for (Index panel = 0; panel < kTaskPanels; ++panel, ahead += matrix.panel_bytes) {
        for (Index line = 0; line < Index{sizeof(OctetGroup)}; line += kCacheLine) __builtin_prefetch(ahead + line);
        add_split_group<1>({row + i * kSplitFloats, 0, 1}, panels[panel * count + i], squares[panel]);
      }
    }
    for (Index panel = 0; panel < kTaskPanels; ++panel) store_rows(squares[panel], 1, sums + panel * kPanelWidth);
    scale_back(matrix, row, kTaskPanels * kPanelWidth, sums);
  }

  void add_weights(const Matrix& matrix, Index output, Index width, float* out) const override {
    const OctetGroup* groups = panel_of<OctetGroup>(matrix, output / kPanelWidth);
    const Index column = output % kPanelWidth;
    for (Index k = 0; k < width; ++k) {
      const OctetGroup& group = groups[k / kGroupDepth];
      out[k] += group.values[k % kGroupDepth / kOctet][column][k % kOctet] * widen(group.scales[column]);
    }
  }
};

}  // namespace i8mm
