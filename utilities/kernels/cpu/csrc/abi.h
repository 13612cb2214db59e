// What Python hands to the kernels. abi.py mirrors these structures field by field, and a test compares them.
#pragma once

#include <cstdint>

using Index = int64_t;

// A panel is a [depth, 32] slice of a matrix: in 16 bits, one cache line per step of depth.
constexpr Index kPanelWidth = 32;
// A page is as long as a panel is wide, so its transposed keys are a panel.
constexpr Index kPageTokens = kPanelWidth;

// How many of an output's int8 weights share a scale.
constexpr Index kGroupDepth = 32;
// The depth of a packed panel's blocks divides this.
constexpr Index kMaxBlockDepth = 256;

struct Fp16 {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};
// kGroupDepth steps of an int8 panel. Steps come in pairs, because one instruction multiplies and adds two.
struct Int8Group {
  int8_t values[kGroupDepth / 2][kPanelWidth][2];
  Fp16 scales[kPanelWidth];
};

enum class Element : Index { fp32, fp16, bf16, int8, packed };
enum class Activation : Index {
  none, relu, silu, gelu, gelu_tanh, quick_gelu, mish, elu, leaky_relu, relu6, hardswish, sigmoid, tanh
};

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

// A packed panel is a run of blocks. A block starts with its Fp16 scales, and its other fields are at these offsets in
// bytes, or absent where that is 0. Each field's last dimension is kPanelWidth. quantization/formats.py has their meaning.
struct BlockLayout {
  Index zeros, mins;               // int8 and Fp16
  Index group_scales, group_mins;  // int8, for each group
  Index levels;                    // for each group, its words
  Index bytes;
  Index bits, group_depth, block_depth;
  float zero;  // where there are neither zeros nor mins
};

struct Matrix {
  const void* data;            // [panels, depth, kPanelWidth], or [panels, groups] of Int8Group, or [panels, blocks]
  const float* bias;           // [panels, kPanelWidth], or null
  const int32_t* input_order;  // [depth]: the input that each step multiplies, or -1 for none. Null if they are in order
  const float* input_scales;   // [inputs]: what each input is multiplied by first, or null
  Index panels, depth;         // a quantized matrix's depth includes its padding
  Element element;
  BlockLayout layout;
  Index gated;  // each panel holds 16 gate outputs, then the 16 outputs that they gate
};

// What an adapter adds to one matrix. `up` has that matrix's panels.
struct LoraWeights {
  Matrix down, up;  // down.data is null where it adds nothing
};

struct Embed {
  Matrix tokens, positions;  // positions.data may be null
  Rows out;
  float scale;
};

struct Norm {
  Rows input, out, residual;
  const float* weight;  // [size]
  const float* bias;    // [size], or null
  Index size;           // each run of `size` columns is normalised by itself
  Index subtract_mean;
  float eps;
};

struct Linear {
  Rows input, out, residual;
  Rows reduced;  // room for `input` times its adapter's `down`, or null if no adapter can change this matrix
  Rows rounded;  // room for `input` as integers, or null unless the matrix is quantized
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
  Rows rounded;  // room for either as integers, or null unless a matrix is quantized
  const Matrix *up, *down;  // [experts]. `up` is gated
  Index top_k, renormalize;
  Activation activation;
  float scale;
};

struct Rotation {
  Rows out;                       // [tokens, cosines then sines]
  const float* frequencies;       // [out.width / 2]
  const float* long_frequencies;  // for the batch's long_context rows, or null
  float scale;
};

struct Attention {
  Rows queries, keys, values, rotation, out;  // keys and values are null if an earlier layer stored them
  void* cache;          // [pages, kv_heads, keys then values]
  const float* slopes;  // [heads], or null
  Index page_stride;    // in elements
  Element element;
  Index heads, kv_heads, head_dim;
  Index window;  // how many keys a query sees, its own included
  float scale;
  float soft_cap;                        // 0 for none
  float tuning_period, tuning_strength;  // of temperature tuning, or 0
};

struct KeepSampled {
  Rows input, out;
};

enum class Kind : Index { embed, norm, linear, experts, rotation, attention, keep_sampled };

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
