// Prints how the C++ kernels would share one layer's attention: its tasks, and the share of the room for partials in use.
// The arguments are the threads, the heads, the KV heads, and then each sequence's cached and new tokens.
#include <cstdio>
#include <cstdlib>

#include "attention/plan.h"

int main(int count, char** arguments) {
  const auto number = [&](int index) { return std::atoi(arguments[index]); };
  std::vector<int32_t> positions, first_rows{0};
  for (int i = 4; i < count; i += 2) {
    for (int token = 0; token < number(i + 1); ++token) positions.push_back(number(i) + token);
    first_rows.push_back(positions.size());
  }
  Batch batch{};
  batch.tokens = positions.size(), batch.sequences = first_rows.size() - 1;
  batch.positions = positions.data(), batch.first_rows = first_rows.data();
  Attention op{};
  op.heads = number(2), op.kv_heads = number(3), op.head_dim = 256, op.window = 1 << 30;

  static float room[attention::kRoomForPartials];
  attention::Plan plan;
  plan.make(op, batch, number(1), room);
  Index used = 0;
  for (const attention::Span& span : plan.spans) {
    if (span.partials) used += op.kv_heads * span.blocks * span.rows * attention::Partial::size(attention::PageLayout(256));
  }
  std::printf("%ld %f\n", long(plan.reads.size() * op.kv_heads), double(used) / attention::kRoomForPartials);
}
