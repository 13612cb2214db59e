// Chooses a token from each row of logits, as kernels/sampling.py describes. Nothing is sorted.
//
// A token's distance is how far its score lies below the best. Each filter keeps the tokens whose distance is nearest
// to some centre, until their count or their weight reaches a target. That radius is found by bisection on its bits.
#pragma once

#include <vector>

#include "functions.h"

namespace sampler {

// The rows are padded to whole runs, whose four vectors are summed apart so that the additions do not wait in line.
constexpr Index kRun = 4 * kLanes;
constexpr Index kBlock = 8 * kRun;  // the draw first finds its block, and then its token

// The sum of `term(i)` over the vectors that start at i in [begin, end).
template <class Term>
float sum_over(Index begin, Index end, Term term) {
  Vec sums[4] = {};
  for (Index i = begin; i < end; i += kRun) {
    for (Index part = 0; part < 4; ++part) sums[part] += term(i + part * kLanes);
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// One thread's copy of the row that it is sampling.
class Row {
 public:
  explicit Row(Index size) : size_(size), padded_(round_up(size, kBlock)), scores_(padded_), weights_(padded_) {}

  SamplingResult sample(const SamplingBatch& batch, Index row) {
    const float* logits = batch.logits + row * batch.stride;
    const Filters& filters = batch.filters[row];
    std::copy_n(logits, size_, scores_.data());
    std::fill(scores_.begin() + size_, scores_.end(), -INFINITY);
    const float log_total = filters.wants_logprobs ? log_sum_exp() : 0;
    edit(batch, row);

    const float peak = find_peak();
    if (!std::isfinite(peak)) {
      const bool finite = std::all_of(logits, logits + size_, [](float logit) { return std::isfinite(logit); });
      return {0, 0, 0, float(finite ? SamplingStatus::none_allowed : SamplingStatus::not_finite)};
    }
    const Index token = filters.temperature ? draw_token(filters, peak, batch.draws[row]) : first_with(peak);
    return {float(token), logits[token], log_total, float(SamplingStatus::sampled)};
  }

 private:
  Vec scores(Index i) const { return load(&scores_[i]); }
  Vec weights(Index i) const { return load(&weights_[i]); }

  // The best score, or NaN if any is.
  float find_peak() const {
    Vec peaks[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    const float nans = sum_over(0, padded_, [&](Index i) {
      Vec& peak = peaks[i / kLanes % 4];
      peak = max(scores(i), peak);
      return scores(i) == scores(i) ? Vec{} : splat(1);
    });
    return nans ? NAN : max_of(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
  }

  Index first_with(float score) const {
    Index begin = 0;
    while (!sum_over(begin, begin + kBlock, [&](Index i) { return scores(i) == score ? splat(1) : Vec{}; })) begin += kBlock;
    return std::find(scores_.begin() + begin, scores_.end(), score) - scores_.begin();
  }

  float log_sum_exp() const {
    const float peak = find_peak();
    return peak + std::log(sum_over(0, padded_, [&](Index i) { return exp(scores(i) - peak); }));
  }

  void edit(const SamplingBatch& batch, Index row) {
    for (Index i = batch.edit_bounds[row * kEditStages]; i < batch.edit_bounds[(row + 1) * kEditStages]; ++i) {
      const Edit& edit = batch.edits[i];
      float& score = scores_[Index(edit.token)];
      const float penalized[] = {score / edit.penalty, score * edit.penalty};  // a branch here would be unpredictable
      score = penalized[score < 0] + edit.offset;
    }
    if (batch.mask_numbers[row] < 0) return;
    const uint8_t* mask = batch.masks + batch.mask_numbers[row] * batch.mask_bytes;
    const IntVec lanes = lane_numbers();
    for (Index i = 0; i < size_; i += kLanes) {
      const IntVec allowed = ((read_as<int32_t>(mask + i / 32 * 4) >> i % 32) >> lanes) & 1;
      store(&scores_[i], allowed != 0 ? scores(i) : splat(-INFINITY));
    }
  }

  Index draw_token(const Filters& filters, float peak, double draw) {
    for (Index i = 0; i < padded_; i += kLanes) {
      const Vec distances = peak - scores(i);
      store(&scores_[i], distances);  // which is what `scores_` holds from here on
      store(&weights_[i], exp(-distances / filters.temperature));
    }
    const auto weight = [&](Index i) { return weights(i); };
    if (0 < filters.top_k && filters.top_k < size_) keep_nearest(0, filters.top_k, [](Index) { return splat(1); });
    if (filters.top_p < 1) keep_nearest(0, filters.top_p * sum_over(0, padded_, weight), weight);
    if (filters.min_p) {  // the best token weighs exactly 1, so min_p is a weight too
      for (Index i = 0; i < padded_; i += kLanes) store(&weights_[i], weights(i) >= filters.min_p ? weights(i) : Vec{});
    }
    if (filters.typical_p < 1) {  // a token's surprisal is nearest to the entropy when its distance is to the mean one
      const float total = sum_over(0, padded_, weight);
      const float moment = sum_over(0, padded_, [&](Index i) { return weights(i) > 0.f ? weights(i) * scores(i) : Vec{}; });
      keep_nearest(moment / total, std::max(filters.typical_p * total, 1e-30f), weight);
    }
    return token_at(draw);
  }

  // Keeps the tokens within the smallest radius of `centre` whose amounts add up to `target`.
  template <class Amount>
  void keep_nearest(float centre, float target, Amount amount) {
    const auto offsets = [&](Index i) { return Vec(IntVec(scores(i) - centre) & 0x7fffffff); };
    uint32_t bits = 0;  // those of a float that is not negative are in the same order as its values
    for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
      const IntVec bound = IntVec{} + int32_t(bits | bit);
      if (sum_over(0, padded_, [&](Index i) { return IntVec(offsets(i)) < bound ? amount(i) : Vec{}; }) < target) bits |= bit;
    }
    const IntVec radius = IntVec{} + int32_t(bits);
    for (Index i = 0; i < padded_; i += kLanes) store(&weights_[i], IntVec(offsets(i)) <= radius ? weights(i) : Vec{});
  }

  // The token at this share of the cumulative weight. If rounding carries the point past the end, it is the last one.
  Index token_at(double draw) const {
    const auto block_weight = [&](Index begin) { return sum_over(begin, begin + kBlock, [&](Index i) { return weights(i); }); };
    double total = 0;
    for (Index begin = 0; begin < padded_; begin += kBlock) total += block_weight(begin);
    double remaining = draw * total;
    Index block = 0;
    double remaining_in_block = 0;
    for (Index begin = 0; begin < padded_ && remaining >= 0; begin += kBlock) {
      const float weight = block_weight(begin);
      if (weight == 0) continue;
      block = begin;
      remaining_in_block = remaining;
      remaining -= weight;
    }
    Index token = 0;
    for (Index i = block; i < block + kBlock && remaining_in_block >= 0; ++i) {
      if (weights_[i] == 0) continue;
      token = i;
      remaining_in_block -= weights_[i];
    }
    return token;
  }

  Index size_, padded_;
  std::vector<float> scores_, weights_;
};

}  // namespace sampler
