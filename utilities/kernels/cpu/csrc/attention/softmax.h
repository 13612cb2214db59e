// The softmax of one block of scores, and the merging of blocks. Scores are in bits: a key weighs two to its score.
#pragma once

#include <limits>

#include "../functions.h"
#include "block.h"

namespace attention {

constexpr float kLog2E = 1.44269504f;
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// Two to the power of x <= 0. It is exactly 1 at 0 and exactly 0 far below, and otherwise within 1e-4 unless `kExact`.
template <bool kExact>
Vec exp2(Vec x) {
  constexpr float kLowest = -60;  // keeps products clear of slow subnormals
  const Vec biased_power = x + (kRounder + 127), fraction = x - (biased_power - (kRounder + 127));
  const Vec series = kExact ? polynomial(fraction, 1.53533622e-4f, 1.33988748e-3f, 9.61843736e-3f, 0.0555033247f, 0.240226479f,
                                         0.693147203f, 1.f)
                            : polynomial(fraction, 0.0550089308f, 0.242210984f, 0.69328293f, 1.f);
  return x < kLowest ? Vec{} : series * Vec(IntVec(biased_power) << 23);
}

// One row's attention to some of its keys, before the division by the total weight. It is a view of `size` floats.
struct Partial {
  float* data;

  static Index size(const PageLayout& layout) { return kLanes + layout.padded_dim; }
  float& peak() const { return data[0]; }   // the highest score, whose key weighs 1
  float& total() const { return data[1]; }  // of the weights
  float* sums() const { return data + kLanes; }

  // Adds later keys. If the row sees none of them, nothing changes.
  void merge(Partial later, Index dim) const {
    const float new_peak = std::max(peak(), later.peak());
    const Vec mine = exp2<true>(splat(peak() - new_peak)), theirs = exp2<true>(splat(later.peak() - new_peak));
    for (Index d = 0; d < dim; d += kLanes) store(sums() + d, fma(load(later.sums() + d), theirs, load(sums() + d) * mine));
    total() = total() * mine[0] + later.total() * theirs[0];
    peak() = new_peak;
  }
};

// Gives no weight to those of `keys` that are not `seen`.
inline void mask(float* scores, Keys keys, Keys seen) {
  const Vec hidden = splat(-std::numeric_limits<float>::infinity());
  const auto hide = [&](Index begin, Index end) {
    for (Index key = begin / kLanes * kLanes; key < end; key += kLanes) {
      const IntVec numbers = lane_numbers() + int32_t(key);
      const Vec from_begin = numbers < int32_t(seen.begin) ? hidden : load(scores + key);
      store(scores + key, numbers < int32_t(seen.end) ? from_begin : hidden);
    }
  };
  hide(keys.begin, std::min(seen.begin, keys.end));
  hide(std::max(seen.end, keys.begin), keys.end);
}

inline float peak_of(const float* scores, Keys keys) {
  Vec even = splat(kNoPeak), odd = even;
  for (Index key = keys.begin; key < keys.end; key += 2 * kLanes) {
    even = max(even, load(scores + key));
    odd = max(odd, load(scores + key + kLanes));
  }
  return max_of(max(even, odd));
}

// Turns scores into weights, and returns their total.
template <bool kExact>
float exponentiate(float* scores, Keys keys, float peak) {
  Vec total{};
#pragma GCC unroll 2
  for (Index key = keys.begin; key < keys.end; key += kLanes) {
    const Vec weight = exp2<kExact>(load(scores + key) - peak);
    store(scores + key, weight);
    total += weight;
  }
  return sum_of(total);
}

}  // namespace attention
