// The library's entry points: convert and pack a matrix, replay a recorded forward pass on a batch, and sample from its logits.
#include <omp.h>

#include "attention.h"
#include "convert/ggml.h"
#include "convert/repacking.h"
#include "convert/rounding.h"
#include "experts.h"
#include "linear.h"
#include "matmul/table.h"
#include "recurrent.h"
#include "rowwise.h"
#include "sampler.h"

namespace {

// How often an instruction may call `Team::share`, which traps if a step has used up its counters.
constexpr Index kMaxLoopsPerInstruction = 7;

template <class Op>
const Op& as(const Instruction& instruction) {
  return *static_cast<const Op*>(instruction.arguments);
}

void execute(const Instruction& instruction, const Batch& batch, float* partials, experts::Grouping& grouping, Team& team) {
  switch (instruction.kind) {
    case Kind::embed: return rowwise::run(as<Embed>(instruction), batch, team);
    case Kind::given: return rowwise::run(as<Given>(instruction), batch, team);
    case Kind::norm: return rowwise::run(as<Norm>(instruction), batch, team);
    case Kind::linear: return linear::run(as<Linear>(instruction), batch, team);
    case Kind::experts: return experts::run(as<Experts>(instruction), batch, grouping, team);
    case Kind::multiply: return rowwise::run(as<Multiply>(instruction), batch, team);
    case Kind::rotation: return rowwise::run(as<Rotation>(instruction), batch, team);
    case Kind::attention: return attention::run(as<Attention>(instruction), batch, partials, team);
    case Kind::convolve: return recurrent::run(as<Convolve>(instruction), batch, team);
    case Kind::scan: return recurrent::run(as<Scan>(instruction), batch, team);
    case Kind::keep_sampled: return rowwise::run(as<KeepSampled>(instruction), batch, team);
  }
}

}  // namespace

// Writes each row's largest magnitude, in the weights' own type.
extern "C" __attribute__((visibility("default")))
void find_peaks(const FloatWeights* source, Index rows, void* peaks, Index threads) {
  if (source->element == Element::fp32) convert::find_peaks(*source, rows, static_cast<int32_t*>(peaks), threads);
  else convert::find_peaks(*source, rows, static_cast<int16_t*>(peaks), threads);
}

extern "C" __attribute__((visibility("default")))
void round_weights(const FloatWeights* source, const Quantized* matrix, Index threads) {
  convert::round_weights(*source, *matrix, threads);
}

extern "C" __attribute__((visibility("default")))
void read_ggml_blocks(const GgmlBlocks* source, const Quantized* matrix, Index threads) {
  convert::read_ggml_blocks(*source, *matrix, threads);
}

extern "C" __attribute__((visibility("default")))
void repack_levels(const PackedLevels* source, const Quantized* matrix, Index threads) {
  convert::repack_levels(*source, *matrix, threads);
}

// Gives the matrix the kernel for its format, if there is one, and says how much room that kernel needs.
extern "C" __attribute__((visibility("default")))
void choose_kernel(Matrix* matrix) {
  matrix->kernel = table::choose(matrix->format);
  if (!matrix->kernel) return;
  matrix->panel_bytes = matrix->kernel->panel_bytes(*matrix);
  matrix->rounded_width = matrix->kernel->rounded_width(*matrix);
}

// Fills `count` of the matrix's panels. `weights` has the outputs of just those, in the order of their columns.
extern "C" __attribute__((visibility("default")))
void pack_panels(const Matrix* matrix, const Weights* weights, Index first_panel, Index count, Index threads) {
  // The system clears a huge page when it is first written, which takes longer than packing it. One call's panels span
  // too few pages for every thread to clear one, so the first call writes to all of the matrix's.
  constexpr Index kHugePage = 2 << 20;
  const Index bytes = first_panel == 0 ? matrix->panels * matrix->panel_bytes : 0;
#pragma omp parallel for num_threads(threads) if (bytes > kHugePage)
  for (Index distance = 0; distance < bytes; distance += kHugePage) matrix->data[bytes - 1 - distance] = 0;
#pragma omp parallel for num_threads(threads)
  for (Index i = 0; i < count; ++i) matrix->kernel->pack(*matrix, *weights, i, matrix->data + (first_panel + i) * matrix->panel_bytes);
}

extern "C" __attribute__((visibility("default")))
void run_step(const Instruction* program, Index length, const Batch* batch, Index threads) {
  float* partials = attention::room_for_partials();
  std::vector<experts::Grouping> groupings(length);  // empty, but for the instructions that are experts
  auto counters = Team::counters_for(length * kMaxLoopsPerInstruction, threads);
#pragma omp parallel num_threads(threads)
  {
    Team team(counters, omp_get_thread_num(), omp_get_num_threads());
    for (Index i = 0; i < length; ++i) execute(program[i], *batch, partials, groupings[i], team);
  }
}

// Runs one linear layer, on rows that lie end to end. The bias, if there is one, and each row of `out` fill whole panels.
// Python would take longer to describe that instruction than a small matrix takes to multiply.
extern "C" __attribute__((visibility("default")))
void multiply_rows(const Matrix* matrix, float* input, float* bias, float* out, Index rows, Index inputs, Index threads) {
  const Index outputs = matrix->panels * kPanelWidth, width = matrix->rounded_width;
  const Index stride = ceil_div(width, kPanelWidth) * kPanelWidth + kPanelWidth / 2;  // never a power of two
  attention::Floats rounded;
  Linear op{};
  op.input = {input, inputs, inputs}, op.out = {out, outputs, outputs};
  if (width) op.rounded = {rounded.with_room_for(rows * stride), width, stride};
  op.matrix = *matrix, op.matrix.bias = bias;
  op.scale = 1, op.clip = std::numeric_limits<float>::infinity();
  Batch batch{};
  batch.tokens = rows;
  const Instruction instruction{Kind::linear, &op};
  run_step(&instruction, 1, &batch, threads);
}

extern "C" __attribute__((visibility("default")))
void sample_rows(const SamplingBatch* batch, Index threads) {
  constexpr Index kMinLogitsPerThread = 1 << 15;  // waking a thread for fewer costs more than it saves
  threads = std::clamp<Index>(batch->rows * batch->vocabulary / kMinLogitsPerThread, 1, std::min(threads, batch->rows));
  auto counters = Team::counters_for(1, threads);
#pragma omp parallel num_threads(threads)
  {
    sampler::Row row(batch->vocabulary);
    Team team(counters, omp_get_thread_num(), omp_get_num_threads());
    team.share(batch->rows, [&](Index index) { batch->results[index] = row.sample(*batch, index); });
  }
}
