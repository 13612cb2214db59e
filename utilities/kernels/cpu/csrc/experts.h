// A mixture of experts: route each row, run each chosen expert once on all of its rows, and add up each row's results.
//
// An expert that no row chose is never read. The experts' matrices run as linear.h runs any, and a row's results are
// added in the order of its own choices, so it does not depend on the rows beside it.
#pragma once

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "linear.h"
#include "rowwise.h"

namespace experts {

// One of the top_k experts that a row chose. They are kept, row by row, in `op.choices`.
struct __attribute__((may_alias)) Choice {
  int32_t expert;
  float weight;
};

inline Choice* choices_of(const Experts& op, Index row) { return reinterpret_cast<Choice*>(op.choices[row]); }

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

// Turns a row of the router's logits into scores.
inline void score(const Experts& op, float* begin, float* end) {
  if (op.sigmoid) {
    for (float* each = begin; each < end; ++each) *each = 1 / (1 + std::exp(-*each));
    return;
  }
  const float peak = *std::max_element(begin, end);
  float total = 0;
  for (float* each = begin; each < end; ++each) total += *each = std::exp(*each - peak);
  for (float* each = begin; each < end; ++each) *each /= total;
}

// Rules out the experts of all but the top_groups whose two best add up to the most.
inline void keep_best_groups(const Experts& op, std::vector<float>& ranks) {
  const Index size = ranks.size() / op.groups;
  thread_local std::vector<float> totals;
  totals.clear();
  for (auto group = ranks.begin(); group < ranks.end(); group += size) {
    float best = kRuledOut, second = kRuledOut;
    for (Index i = 0; i < size; ++i) second = std::max(second, std::min(best, group[i])), best = std::max(best, group[i]);
    totals.push_back(best + second);
  }
  for (Index dropped = op.top_groups; dropped < op.groups; ++dropped) {
    const auto worst = std::min_element(totals.begin(), totals.end());
    std::fill_n(ranks.begin() + (worst - totals.begin()) * size, size, kRuledOut);
    *worst = -kRuledOut;
  }
}

// Chooses a row's top_k experts, best first, and weighs each by its score. It overwrites the logits.
inline void route(const Experts& op, Index row) {
  float* scores = op.router_logits[row];
  const Index count = op.router_logits.width;
  score(op, scores, scores + count);
  thread_local std::vector<float> ranks;
  ranks.assign(scores, scores + count);
  for (Index i = 0; op.choice_bias && i < count; ++i) ranks[i] += op.choice_bias[i];
  if (op.top_groups < op.groups) keep_best_groups(op, ranks);

  Choice* choices = choices_of(op, row);
  float total = 0;
  for (Index k = 0; k < op.top_k; ++k) {
    const int32_t expert = std::max_element(ranks.begin(), ranks.end()) - ranks.begin();
    choices[k] = {expert, scores[expert]};
    total += scores[expert];
    ranks[expert] = kRuledOut;
  }
  for (Index k = 0; k < op.top_k; ++k) {
    if (op.renormalize) choices[k].weight /= total + op.eps;
    if (op.expert_scales) choices[k].weight *= op.expert_scales[choices[k].expert];
  }
}

// Which of an expert's two matrices. It is also the place of that matrix's LoRA slot among the expert's.
enum Stage : Index { kUp, kDown };

// Returns what a row's adapter adds to an expert's two matrices, or null if the row has no adapter.
inline const LoraWeights* adapter_of(const Experts& op, const Batch& batch, Index row, Index expert) {
  for (const AdapterRun* run = batch.runs; op.reduced && run < batch.runs + batch.adapter_runs; ++run) {
    const bool has_row = op.input.only_sampled ? run->sampled_begin <= row && row < run->sampled_end : run->begin <= row && row < run->end;
    if (has_row) return run->lora_slots + op.lora_slot + 2 * expert;
  }
  return nullptr;
}

// Some consecutive rows of the sorted buffers, all for one expert.
struct Block {
  Index expert, first_row, rows;
};

// One layer's choices, sorted by expert. It lasts the whole step, because a thread that has fallen behind still reads it
// to learn how many tasks each loop had.
struct Grouping {
  std::vector<Index> sorted_rows;  // [rows, top_k]: each choice's row in the sorted buffers
  std::vector<Block> blocks;
  std::vector<std::vector<AdapterRun>> adapted;  // by expert, in rows of the sorted buffers. Empty if the batch has no adapter

  void find_adapted(const Experts& op, const Batch& batch) {
    adapted.resize(op.router_logits.width);
    for (Index choice = 0; choice < Index(sorted_rows.size()); ++choice) {
      const Index row = choice / op.top_k, expert = choices_of(op, row)[choice % op.top_k].expert, sorted = sorted_rows[choice];
      const LoraWeights* lora = adapter_of(op, batch, row, expert);
      if (!lora) continue;
      std::vector<AdapterRun>& runs = adapted[expert];
      if (runs.empty() || runs.back().lora_slots != lora || runs.back().end != sorted) runs.push_back({lora, sorted, sorted, sorted, sorted});
      runs.back().end = runs.back().sampled_end = sorted + 1;
    }
  }

  void sort(const Experts& op, Index rows) {
    const Index count = op.router_logits.width;
    std::vector<Index> next_row(count + 1);  // by expert
    for (Index row = 0; row < rows; ++row) {
      for (Index k = 0; k < op.top_k; ++k) ++next_row[choices_of(op, row)[k].expert + 1];
    }
    std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());

    for (Index expert = 0; expert < count; ++expert) {
      const Index first = next_row[expert], length = next_row[expert + 1] - first;
      const Index parts = ceil_div(length, linear::kBlockRows);
      for (Index part = 0; part < parts; ++part) {
        const Index begin = length * part / parts, end = length * (part + 1) / parts;
        blocks.push_back({expert, first + begin, end - begin});
      }
    }

    sorted_rows.reserve(rows * op.top_k);
    for (Index row = 0; row < rows; ++row) {
      for (Index k = 0; k < op.top_k; ++k) sorted_rows.push_back(next_row[choices_of(op, row)[k].expert]++);
    }
  }
};

// Multiplies each block of `input` by its expert's matrix. A task is one block and a few neighbouring panels.
inline void multiply_blocks(const Experts& op, Team& team, const Grouping& grouping, Stage stage, const Rows& input, const Rows& out) {
  const Matrix* matrices = stage == kUp ? op.up : op.down;
  const std::vector<Block>& blocks = grouping.blocks;
  const Index panels = matrices[0].panels, tasks_per_block = ceil_div(panels, kTaskPanels);
  team.share(blocks.size() * tasks_per_block, [&](Index task) {
    const Block& block = blocks[task / tasks_per_block];
    Linear layer{};
    layer.input = input, layer.out = out, layer.rounded = op.rounded, layer.reduced = op.reduced;
    layer.matrix = matrices[block.expert], layer.lora_slot = stage;
    layer.activation = stage == kUp ? op.activation : Activation::none;
    layer.scale = 1, layer.clip = std::numeric_limits<float>::infinity();
    Batch batch{};  // a task reads only its adapters
    if (!grouping.adapted.empty()) {
      batch.runs = grouping.adapted[block.expert].data(), batch.adapter_runs = grouping.adapted[block.expert].size();
    }
    linear::run_task(layer, batch, block.first_row, block.rows, task % tasks_per_block * kTaskPanels, kTaskPanels);
  });
}

// Whether two matrices take a row in the same form.
inline bool round_alike(const Matrix& a, const Matrix& b) {
  const bool same_format = std::memcmp(&a.format, &b.format, sizeof(Format)) == 0;  // and so the same kernel
  return same_format && a.depth == b.depth && a.input_order == b.input_order && a.input_scales == b.input_scales;
}

// Gives a row to each of its experts, rounded if the expert's kernel wants that. Copying is quicker than rounding it again.
inline void scatter(const Experts& op, Index row, const Index* sorted_rows) {
  const Choice* choices = choices_of(op, row);
  for (Index k = 0; k < op.top_k; ++k) {
    const Matrix& up = op.up[choices[k].expert];
    if (!up.rounded_width) {
      std::copy_n(op.input[row], op.input.width, op.sorted[sorted_rows[k]]);
    } else if (k > 0 && round_alike(up, op.up[choices[0].expert])) {
      std::memcpy(op.rounded[sorted_rows[k]], op.rounded[sorted_rows[0]], op.rounded.width * sizeof(float));
    } else {
      linear::round_row(up, op.input[row], op.input.width, op.rounded[sorted_rows[k]]);
    }
  }
}

// Rounds what each of a row's experts has computed so far, if the kernel of that expert's second matrix wants that.
inline void round_hidden(const Experts& op, Index row, const Index* sorted_rows) {
  for (Index k = 0; k < op.top_k; ++k) {
    const Matrix& down = op.down[choices_of(op, row)[k].expert];
    if (down.rounded_width) linear::round_row(down, op.hidden[sorted_rows[k]], op.hidden.width, op.rounded[sorted_rows[k]]);
  }
}

// Multiplies what each of a row's experts takes at this stage by the `down` of the row's adapter, if it has one.
inline void reduce_for_adapter(const Experts& op, const Batch& batch, Index row, const Index* sorted_rows, Stage stage) {
  for (Index k = 0; k < op.top_k; ++k) {
    const LoraWeights* lora = adapter_of(op, batch, row, choices_of(op, row)[k].expert);
    if (!lora || !lora[stage].down.data) continue;
    linear::reduce_rows(lora[stage], stage == kUp ? op.input[row] : op.hidden[sorted_rows[k]], 0, 1, op.reduced[sorted_rows[k]], 0);
  }
}

// out = residual + scale * the weighted sum of a row's results
inline void combine(const Experts& op, Index row, const Index* sorted_rows) {
  const Choice* choices = choices_of(op, row);
  for (Index column = 0; column < op.out.width; column += kLanes) {
    Vec sum{};
    for (Index k = 0; k < op.top_k; ++k) sum = fma(splat(choices[k].weight), load(op.sorted[sorted_rows[k]] + column), sum);
    sum *= op.scale;
    if (op.residual) sum += load(op.residual[row] + column);
    store(op.out[row] + column, sum);
  }
}

inline void run(const Experts& op, const Batch& batch, Grouping& grouping, Team& team) {
  rowwise::for_each_row(op.input, batch, team, [&](Index row) { route(op, row); });
  team.share(1, [&](Index) {
    grouping.sort(op, op.input.count(batch));
    if (batch.adapter_runs) grouping.find_adapted(op, batch);
  });
  const auto sorted_rows = [&](Index row) { return &grouping.sorted_rows[row * op.top_k]; };

  rowwise::for_each_row(op.input, batch, team, [&](Index row) {
    scatter(op, row, sorted_rows(row));
    reduce_for_adapter(op, batch, row, sorted_rows(row), kUp);
  });
  multiply_blocks(op, team, grouping, kUp, op.sorted, op.hidden);
  if (op.rounded || batch.adapter_runs) {
    rowwise::for_each_row(op.input, batch, team, [&](Index row) {
      round_hidden(op, row, sorted_rows(row));
      reduce_for_adapter(op, batch, row, sorted_rows(row), kDown);
    });
  }
  multiply_blocks(op, team, grouping, kDown, op.hidden, op.sorted);
  rowwise::for_each_row(op.input, batch, team, [&](Index row) { combine(op, row, sorted_rows(row)); });
}

}  // namespace experts
