// The table of matrix kernels. A matrix gets the first that takes its format and runs on this processor.
//
// To add a kernel, implement kernel.h in a file beside this one, and give it a row above those that it should replace.
// If it needs further instructions, add a build to build.py, and put its #include and its row under that build's #ifdef.
#pragma once

#include "codebook.h"
#include "floating.h"
#include "integer.h"
#include "packed.h"
#if defined(__x86_64__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include "bf16.h"
#endif
#ifdef __x86_64__
#include "int16.h"
#endif
#ifdef __AMX_BF16__
#include "amx.h"
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
#include "i8mm.h"
#endif

namespace table {

#ifdef __ARM_FEATURE_MATMUL_INT8
using i8mm::Int8Kernel, i8mm::PackedKernel;
#else
using packed::PackedKernel;
#endif

struct Row {
  Element element;
  Index bits, group_depth;  // of quantized weights
  Index input_bits;         // what the kernel rounds its inputs to
  bool (*runs_here)();
  const Kernel* kernel;
  Codebook codebook = Codebook::none;
};

inline bool any_processor() { return true; }
inline bool has_dot_product() { return kHasDotProduct; }

template <class SomeKernel>
constexpr SomeKernel kThe{};

template <Codebook kCodebook, Index kGroup>
constexpr Row kCodesRow{
    Element::quantized, 4, kGroup, 8, any_processor, &kThe<PackedKernel<4, kGroup, codebook::Levels<kCodebook, kGroup>>>, kCodebook};

constexpr Row kRows[] = {
    // element, bits, group, input bits, processor, kernel
    {Element::fp32, 0, 0, 32, any_processor, &kThe<FloatKernel<float>>},
    {Element::fp16, 0, 0, 32, any_processor, &kThe<FloatKernel<Fp16>>},
#if defined(__AMX_BF16__)
    {Element::bf16, 0, 0, 16, any_processor, &kThe<amx::TileKernel>},
#elif defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    {Element::bf16, 0, 0, 16, any_processor, &kThe<bf16::VectorKernel>},
#elif defined(__x86_64__)  // NEON's narrow vectors would take longer to unpack 12 bits than to read 16
    {Element::bf16, 0, 0, 32, any_processor, &kThe<bf16::VectorKernel>},
#endif
    {Element::bf16, 0, 0, 32, any_processor, &kThe<FloatKernel<Bf16>>},
#ifdef __x86_64__
    {Element::int16, 0, 0, 16, any_processor, &kThe<int16::Kernel>},
#endif
    {Element::quantized, 8, 32, 8, has_dot_product, &kThe<PackedKernel<8, 32>>},
    {Element::quantized, 8, 32, 16, any_processor, &kThe<Int8Kernel>},
    {Element::quantized, 6, 16, 8, any_processor, &kThe<PackedKernel<6, 16>>},
    {Element::quantized, 5, 32, 8, any_processor, &kThe<PackedKernel<5, 32>>},
    {Element::quantized, 4, 32, 8, any_processor, &kThe<PackedKernel<4, 32>>},
    {Element::quantized, 4, 16, 8, any_processor, &kThe<PackedKernel<4, 16>>},
    kCodesRow<Codebook::fp4, 32>,
    kCodesRow<Codebook::fp4, 16>,
    kCodesRow<Codebook::iq4, 32>,
};

// Returns the kernel for this format, or null if there is none.
inline const Kernel* choose(const Format& format) {
  for (const Row& row : kRows) {
    const bool takes_weights = row.element == format.element && row.bits == format.bits && row.group_depth == format.group_depth;
    if (row.codebook != format.codebook) continue;
    if (format.is_adapter && !dynamic_cast<const AdapterKernel*>(row.kernel)) continue;
    if (takes_weights && row.input_bits >= format.min_input_bits && row.runs_here()) return row.kernel;
  }
  return nullptr;
}

}  // namespace table
