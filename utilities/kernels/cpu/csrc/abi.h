// What Python hands to the kernels. abi.py mirrors these structures field by field, and a test compares them.
#pragma once

#include <cstdint>

using Index = int64_t;

// A panel is the weights of 32 of a matrix's outputs.
constexpr Index kPanelWidth = 32;
// A page is as long as a panel is wide, so its transposed keys are a panel.
constexpr Index kPageTokens = kPanelWidth;

// The depth of a quantized matrix's blocks divides this.
constexpr Index kMaxBlockDepth = 256;

constexpr Index kMaxTaps = 8, kMaxKeyDim = 256;  // of a convolution, and of a scan
constexpr Index kNoState = -1;
constexpr Index kRopeAxes = 3;

struct Fp16 {
  uint16_t bits;
};
struct __attribute__((may_alias)) Bf16 {
  uint16_t bits;
};

enum class Element : Index { fp32, fp16, bf16, quantized, int16 };  // int16 weights are given in fp32, and packing rounds them
enum class Activation : Index {
  none, relu, silu, gelu, gelu_tanh, quick_gelu, mish, elu, leaky_relu, relu6, hardswish, sigmoid, tanh, relu2, swiglu_oai
};
constexpr float kSwigluLimit = 7;

struct LoraWeights;

// Neighbouring sequences with the same adapter.
struct AdapterRun {
  const LoraWeights* lora_slots;
  Index begin, end;
  Index sampled_begin, sampled_end;
};

// The only input that changes from step to step.
struct Batch {
  Index tokens, sequences, sampled, page_table_width, adapter_runs;
  const int32_t* token_ids;     // [tokens]
  const int32_t* positions;     // [tokens]
  const int32_t* first_rows;    // [sequences + 1]
  const int32_t* page_table;    // [sequences, page_table_width]
  const int32_t* sampled_rows;  // [sampled]
  const int32_t* long_context;  // [tokens]
  const AdapterRun* runs;       // [adapter_runs]
  // The pages of one recurrent state after another. The other two say where each begins there, or are kNoState.
  const int32_t* state_pages;
  const int32_t* loaded_states;  // [sequences]
  const int32_t* saved_states;   // [tokens]

  const int32_t* rope_offsets;     // [tokens, kRopeAxes]
  const float* const* given_rows;  // [tokens]: each one's row, or null. It is null itself if no token has one

  const int32_t *last_seen, *token_types, *position_ids;  // [tokens]
};

// Activations. Rows are padded, so that a whole panel can be stored at the end of one.
struct Rows {
  float* data;
  Index width, stride;
  Index only_sampled;

  float* operator[](Index row) const { return data + row * stride; }
  Index count(const Batch& batch) const { return only_sampled ? batch.sampled : batch.tokens; }
  explicit operator bool() const { return data != nullptr; }
};

enum class Codebook : Index { none, fp4, iq4 };

// All that the choice of a matrix's kernel depends on. quantization/formats.py describes the quantized formats.
struct Format {
  Element element;
  Index is_adapter;
  Index min_input_bits;  // the kernel may round its inputs to this many bits, and no fewer
  Index bits, group_depth, block_depth, zero;
  Index has_zeros, has_mins, has_group_scales, has_group_mins;
  Codebook codebook;
};

// One tensor of the weights that are to be packed, with a row for each output. `data` is null if the format has none.
struct WeightRows {
  const char* data;
  Index row_bytes;
  const char* gate;  // the gate's rows, which fill the first half of each panel, or null

  const char* row(Index panel, Index column) const {
    constexpr Index kHalf = kPanelWidth / 2;
    if (!gate) return data + (panel * kPanelWidth + column) * row_bytes;
    return (column < kHalf ? gate : data) + (panel * kHalf + column % kHalf) * row_bytes;
  }
};

struct Weights {
  WeightRows values;  // floating-point weights, or the words of quantized levels
  WeightRows scales, zeros, mins, group_scales, group_mins;
};

// What a conversion fills: the contiguous tensors of a `QuantizedTensor`, each null if the format has none.
struct Quantized {
  Index outputs, depth, bits, group_depth, block_depth;
  int32_t* levels;
  Fp16 *scales, *mins;
  int8_t *zeros, *group_scales, *group_mins;
};

// The next three are what a conversion reads.
struct FloatWeights {
  WeightRows rows;
  Element element;
  Index inputs;
  const float* importance;  // [depth]: how much each input's squared error counts
};

enum class GgmlType : Index { q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4, nvfp4 };

struct GgmlBlocks {
  WeightRows rows;
  GgmlType type;
};

// quantization/grouping.py describes it.
struct PackedLevels {
  const uint32_t* words;
  const int32_t* input_order;  // as in `Matrix`
  Index output_stride, word_stride;
  Index bits, inputs, is_awq;
};

// What a kernel keeps of a matrix beside its panels, if they cannot hold every weight.
struct Exceptions {
  uint32_t* data;
  Index room;
  Index count;  // if packing leaves it above `room`, the matrix must be packed again with that much
};

struct Kernel;

struct Matrix {
  char* data;                  // [panels, panel_bytes], as the kernel lays them out
  const float* bias;           // [panels, kPanelWidth], or null
  const int32_t* input_order;  // [depth]: the input that each step multiplies, or -1 for none. Null if they are in order
  const float* input_scales;   // [inputs]: what each input is multiplied by first, or null
  Index panels, depth;         // a quantized matrix's depth includes its padding
  Index gated;                 // each panel holds 16 gate outputs, then the 16 outputs that they gate
  Format format;
  mutable Exceptions exceptions;
  // `choose_kernel` sets these.
  const Kernel* kernel;
  Index panel_bytes, rounded_width;
};

// What an adapter adds to one matrix. `up` has that matrix's panels.
struct LoraWeights {
  Matrix down, up;  // down.data is null where it adds nothing
};

struct Embed {
  Matrix tokens, positions, types;  // the data of the last two may be null
  Rows out;
  float scale;
};

struct Given {
  Rows otherwise, out;  // `otherwise` is null for zeros
  Index first_column;
};

struct Norm {
  Rows input, out, residual;
  const float* weight;  // [groups, size]
  const float* bias;    // [groups, size], or null
  Index size;           // each run of `size` columns is normalised by itself
  Index groups, subtract_mean;
  float eps;
};

struct Linear {
  Rows input, out, residual;
  Rows reduced;  // room for `input` times its adapter's `down`, or null if no adapter can change this matrix
  Rows rounded;  // room for `input` as the matrix's kernel rounds it, or null if it does not
  Matrix matrix;
  Index lora_slot;
  Activation activation;
  float scale, clip;
  float soft_cap;  // 0 for none
};

struct Experts {
  Rows input, out, residual;
  Rows router_logits;  // [rows, experts]
  Rows choices;        // room for each row's top_k experts and their weights
  // These have a row for each choice, sorted by expert.
  Rows sorted;   // the experts' inputs, and later their results
  Rows hidden;   // between an expert's two matrices
  Rows rounded;  // room for either as a kernel rounds it, or null if none does
  Rows reduced;  // room for either times its adapter's `down`, or null if no adapter can change the experts
  const Matrix *up, *down;  // [experts]
  Index lora_slot;          // that of the first expert's `up`. Then come its `down`, and the other experts'
  // `Routing` in kernels/interface.py describes the rest.
  const float *choice_bias, *expert_scales;  // [experts], or null
  Index top_k, renormalize, sigmoid, groups, top_groups;
  Activation activation;
  float scale, eps;
};

struct Multiply {
  Rows input, gate, out, residual;  // `gate` is as wide as `input`, has one column, or is null
  Activation activation;
  float scale;
};

struct Rotation {
  Rows out;                       // [tokens, cosines then sines]
  const float* frequencies;       // [out.width / 2]
  const float* long_frequencies;  // for the batch's long_context rows, or null
  const int32_t* axes;            // [out.width / 2]: which of a row's rope_offsets each frequency takes, or null
  float scale;
};

struct Attention {
  Rows queries, keys, values, rotation, out;  // keys and values are null if an earlier layer stored them
  Rows relative_bias;                         // a row for each head, or null
  void* cache;          // [pages, kv_heads, keys then values]
  const float* slopes;  // [heads], or null
  const float* sinks;   // [heads], or null
  Index page_stride;    // in elements
  Index group, groups;  // of the cache: a row of the page table has this layer's nth page at n * groups + group
  Element element;
  Index heads, kv_heads, head_dim;
  Index window, lookahead;  // how many keys a query sees up to its own, which counts, and how many after it
  float scale;
  float soft_cap;                                       // 0 for none
  float tuning_period, tuning_strength, tuning_offset;  // of temperature tuning, or 0
};

// Where one operation's part of a recurrent state is. A state is one array, cut into pages.
struct State {
  float* memory;  // [pages, page_size]
  Index page_size, offset;
};

struct Convolve {
  Rows input, out;
  Rows weights;  // a row for each tap, oldest first, and then the bias
  State state;
  Index taps;
  Activation activation;
};

// kernels/interface.py has its equations.
struct Scan {
  Rows queries, keys, values, steps, strengths, out;  // strengths is null unless it is the delta rule
  const float *log_rates, *step_bias, *skip;          // [heads]. skip may be null
  State state;
  Index heads, key_heads, key_dim, value_dim;
  float eps;
};

struct KeepSampled {
  Rows input, out;
};

enum class Kind : Index { embed, given, norm, linear, experts, multiply, rotation, attention, convolve, scan, keep_sampled };

struct Instruction {
  Kind kind;
  const void* arguments;
};

// kernels/sampling.py describes the rest.
constexpr Index kEditStages = 3;

struct Filters {
  float temperature, top_k, top_p, min_p, typical_p, wants_logprobs;
};

struct Edit {
  float token, penalty, offset;
};

enum class SamplingStatus : Index { sampled, none_allowed, not_finite };

struct SamplingResult {
  float token, logit, log_total, status;
};

struct SamplingBatch {
  const float* logits;
  const Filters* filters;
  const double* draws;
  const Edit* edits;
  const int32_t* edit_bounds;
  const uint8_t* masks;
  const int32_t* mask_numbers;
  SamplingResult* results;
  Index rows, vocabulary, stride, mask_bytes;
};
