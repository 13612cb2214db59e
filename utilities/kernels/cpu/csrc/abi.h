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

enum class Element : Index { fp32, fp16, bf16, int8 };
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

struct Matrix {
  const void* data;   // [panels, depth, kPanelWidth], or in int8 [panels, groups] of Int8Group
  const float* bias;  // [panels, kPanelWidth], or null
  Index panels, depth;
  Element element;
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
  Rows rounded;  // room for `input` as int16, or null unless the matrix is int8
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
  Rows rounded;  // room for either as int16, or null unless the matrices are int8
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
