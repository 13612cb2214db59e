// Prints this machine's peak rates as JSON: bytes read from memory per second, and operations per second in each type
// that its processor can multiply.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// Each of the macros FP32, BF16, INT16 and INT8 adds the products of a vector with itself to a vector of 32-bit sums.
#define FP32(sums, x) ((Floats)sums + (Floats)x * (Floats)x)

#ifdef __aarch64__
#include <arm_neon.h>
#define VECTOR_BYTES 16
#define VECTOR_REGISTER "+w"
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define BF16(sums, x) vbfmmlaq_f32((float32x4_t)sums, (bfloat16x8_t)x, (bfloat16x8_t)x)
#define BF16_PRODUCTS 4
#endif
#if defined __ARM_FEATURE_MATMUL_INT8
#define INT8(sums, x) vmmlaq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)x)
#define INT8_PRODUCTS 8
#elif defined __ARM_FEATURE_DOTPROD
#define INT8(sums, x) vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)x)
#define INT8_PRODUCTS 4
#endif

#else
#include <immintrin.h>
#ifdef __AVX512BW__
#define VECTOR_BYTES 64
#define X86(name) _mm512_##name
typedef __m512i Integers;
#else
#define VECTOR_BYTES 32
#define X86(name) _mm256_##name
typedef __m256i Integers;
#endif
#define VECTOR_REGISTER "+v"
#ifdef __AVX512BF16__
#define BF16(sums, x) _mm512_dpbf16_ps((__m512)sums, (__m512bh)x, (__m512bh)x)
#define BF16_PRODUCTS 2
#endif
#if defined __AVX512VNNI__ || defined __AVXVNNI__
#define INT16(sums, x) X86(dpwssd_epi32)((Integers)sums, (Integers)x, (Integers)x)
#define INT8(sums, x) X86(dpbusd_epi32)((Integers)sums, (Integers)x, (Integers)x)
#else
#define INT16(sums, x) (sums + (Sums)X86(madd_epi16)((Integers)x, (Integers)x))
#define INT8(sums, x) (sums + (Sums)X86(madd_epi16)(X86(maddubs_epi16)((Integers)x, (Integers)x), (Integers)x))
#endif
#define INT8_PRODUCTS 4
#endif

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef unsigned Sums __attribute__((vector_size(VECTOR_BYTES)));

// The compiler must assume that the value is both used and changed here, so it can neither drop nor hoist the work.
#define OPAQUE(value) __asm__ volatile("" : VECTOR_REGISTER(value))

enum { LANES = VECTOR_BYTES / 4, CHAINS = 12, STREAMS = 4, STEPS = 5000000, TRIES = 8 };
static const size_t BYTES = 1 << 29, HUGE_PAGE = 1 << 21;  // far more than any cache holds
static Sums* memory;

// Each kernel returns the number of bytes or operations that the calling thread processed.

static double read_memory(void) {
  const size_t length = BYTES / sizeof(Sums) / STREAMS / omp_get_num_threads();
  const Sums* slice = memory + omp_get_thread_num() * STREAMS * length;
  Sums sum = {0};
  for (size_t index = 0; index < length; ++index)
    for (int stream = 0; stream < STREAMS; ++stream) sum += slice[stream * length + index];
  OPAQUE(sum);
  return (double)length * STREAMS * sizeof(Sums);
}

#define VECTOR_KERNEL(name, multiply_add, products_per_lane)         \
  static double name(void) {                                         \
    Sums factor = {0}, sums[CHAINS] = {0};                           \
    for (int step = 0; step < STEPS; ++step)                         \
      for (int chain = 0; chain < CHAINS; ++chain) {                 \
        OPAQUE(factor);                                              \
        sums[chain] = (Sums)multiply_add(sums[chain], factor);       \
        OPAQUE(sums[chain]);                                         \
      }                                                              \
    return 2.0 * products_per_lane * LANES * CHAINS * STEPS;         \
  }

VECTOR_KERNEL(fp32, FP32, 1)
#ifdef BF16
VECTOR_KERNEL(bf16, BF16, BF16_PRODUCTS)
#endif
#ifdef INT16
VECTOR_KERNEL(int16, INT16, 2)
#endif
#ifdef INT8
VECTOR_KERNEL(int8, INT8, INT8_PRODUCTS)
#endif

#if defined __AMX_BF16__ && defined __AMX_INT8__
#define HAS_AMX
enum { TILE_STEPS = STEPS / 10, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };  // the last two are Linux's numbers

static const struct {
  unsigned char palette, reserved[15];
  unsigned short row_bytes[16];
  unsigned char rows[16];
} TILES = {.palette = 1, .row_bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = 16}};

// Multiplies two tiles by two others, into four tiles of 16 x 16 sums. Loading the config sets them all to zero.
#define TILE_KERNEL(name, multiply_add, products_per_sum)  \
  static double name(void) {                               \
    _tile_loadconfig(&TILES);                              \
    for (int step = 0; step < TILE_STEPS; ++step) {        \
      multiply_add(0, 4, 6);                               \
      multiply_add(1, 4, 7);                               \
      multiply_add(2, 5, 6);                               \
      multiply_add(3, 5, 7);                               \
    }                                                      \
    _tile_release();                                       \
    return 2.0 * products_per_sum * 4 * 256 * TILE_STEPS;  \
  }

TILE_KERNEL(amx_bf16, _tile_dpbf16ps, 32)
TILE_KERNEL(amx_int8, _tile_dpbssd, 64)
#endif

// Runs the kernel on all threads at once, and returns the best total rate of several tries.
static double best_rate(double (*kernel)(void)) {
  double best = 0;
  for (int try = 0; try < TRIES; ++try) {
    double done = 0, started = omp_get_wtime();
#pragma omp parallel reduction(+ : done)
    done += kernel();
    const double rate = done / (omp_get_wtime() - started);
    if (rate > best) best = rate;
  }
  return best;
}

#define REPORT(kernel) printf(", \"" #kernel "\": %g", best_rate(kernel))

int main(void) {
  if (!(memory = aligned_alloc(HUGE_PAGE, BYTES))) return 1;
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  printf("{\"bandwidth\": %g", best_rate(read_memory));
  REPORT(fp32);
#ifdef BF16
  REPORT(bf16);
#endif
#ifdef INT16
  REPORT(int16);
#endif
#ifdef INT8
  REPORT(int8);
#endif
#ifdef HAS_AMX
  if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0) {
    REPORT(amx_bf16);
    REPORT(amx_int8);
  }
#endif
  puts("}");
}
