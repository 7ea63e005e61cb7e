/* Prints the machine's peak rate of fp32 multiply-adds, in FLOP/s, and the instruction set used.
 *
 * Build it with -O2 -march=native -ffp-contract=fast -fopenmp. Threads follow OMP_NUM_THREADS. */
#include <omp.h>
#include <stdio.h>

/* CHAINS independent sums hide the latency of a multiply-add, and all stay in registers. */
#if defined(__AVX512F__)
#define INSTRUCTION_SET "AVX-512"
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX2__)
#define INSTRUCTION_SET "AVX2"
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
#define INSTRUCTION_SET "NEON"
enum { LANES = 4, CHAINS = 24 };
#else
#define INSTRUCTION_SET "128-bit"
enum { LANES = 4, CHAINS = 12 };
#endif

enum { STEPS = 8 * 1000 * 1000, REPEATS = 12 };

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

/* Volatile, so that the compiler can neither work out the sums nor drop them. The seed is too small
 * to change a sum. Each sum is its own addend, since Arm's instruction writes over that operand. */
static volatile float seed = 0x1p-30f;
static volatile float sink;

static float multiply_and_add(void) {
    vector factor = (vector){0} + seed;
    vector sums[CHAINS];
    for (int chain = 0; chain < CHAINS; chain++) {
        sums[chain] = factor * seed;
    }
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int chain = 0; chain < CHAINS; chain++) {
            sums[chain] += sums[chain] * factor;
        }
    }
    float total = 0;
    for (int chain = 0; chain < CHAINS; chain++) {
        for (int lane = 0; lane < LANES; lane++) {
            total += sums[chain][lane];
        }
    }
    return total;
}

int main(void) {
    double best = 0;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        double flops = 0;
        float total = 0;
        double start = omp_get_wtime();
#pragma omp parallel reduction(+ : flops, total)
        {
            total += multiply_and_add();
            flops += 2.0 * LANES * CHAINS * STEPS;
        }
        double rate = flops / (omp_get_wtime() - start);
        best = rate > best ? rate : best;
        sink = total;
    }
    printf("%.0f %s\n", best, INSTRUCTION_SET);
    return 0;
}
