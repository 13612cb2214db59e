// Prints this machine's peak rates as JSON: bytes read from memory per second, and operations per second.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512BW__
typedef __m512 Floats;
typedef __m512i Integers;
#define multiply_pairs _mm512_madd_epi16
#else
typedef __m256 Floats;
typedef __m256i Integers;
#define multiply_pairs _mm256_madd_epi16
#endif
typedef unsigned Sums __attribute__((vector_size(sizeof(Integers))));

// The compiler must assume that the value is both used and changed here, so it can neither drop nor hoist the work.
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))

enum { LANES = sizeof(Floats) / sizeof(float), CHAINS = 12, STREAMS = 4, STEPS = 5000000, TRIES = 8 };
static const size_t BYTES = 1 << 29, HUGE_PAGE = 1 << 21;  // far more than any cache holds
static Sums* memory;

// Each of the next three functions returns the number of bytes or operations that the calling thread processed.

static double read_memory(void) {
  const size_t length = BYTES / sizeof(Sums) / STREAMS / omp_get_num_threads();
  const Sums* slice = memory + omp_get_thread_num() * STREAMS * length;
  Sums sum = {0};
  for (size_t index = 0; index < length; ++index)
    for (int stream = 0; stream < STREAMS; ++stream) sum += slice[stream * length + index];
  OPAQUE(sum);
  return (double)length * STREAMS * sizeof(Sums);
}

static double multiply_add_fp32(void) {
  Floats factor = {0}, sums[CHAINS] = {0};
  for (int step = 0; step < STEPS; ++step)
    for (int chain = 0; chain < CHAINS; ++chain) {
      OPAQUE(factor);
      sums[chain] += factor * factor;
    }
  for (int chain = 1; chain < CHAINS; ++chain) sums[0] += sums[chain];
  OPAQUE(sums[0]);
  return 2.0 * LANES * CHAINS * STEPS;
}

static double multiply_add_int16(void) {
  Integers factor = {0};
  Sums sums[CHAINS] = {0};
  for (int step = 0; step < STEPS; ++step)
    for (int chain = 0; chain < CHAINS; ++chain) {
      OPAQUE(factor);
#ifdef __AVX512VNNI__
      sums[chain] = (Sums)_mm512_dpwssd_epi32((Integers)sums[chain], factor, factor);
#else
      sums[chain] += (Sums)multiply_pairs(factor, factor);
#endif
    }
  for (int chain = 1; chain < CHAINS; ++chain) sums[0] += sums[chain];
  OPAQUE(sums[0]);
  return 4.0 * LANES * CHAINS * STEPS;
}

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

int main(void) {
  if (!(memory = aligned_alloc(HUGE_PAGE, BYTES))) return 1;
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  printf("{\"bandwidth\": %g, ", best_rate(read_memory));
  printf("\"fp32\": %g, ", best_rate(multiply_add_fp32));
  printf("\"int16\": %g}\n", best_rate(multiply_add_int16));
}
