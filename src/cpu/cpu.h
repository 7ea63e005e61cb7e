/* The CPU back end, one for each instruction set. */
#ifndef RUSH_CPU_CPU_H
#define RUSH_CPU_CPU_H

#include "runtime/backend.h"

/* Of those that a machine has, a later one is better. */
typedef enum cpu_isa {
    ISA_PORTABLE,
    ISA_NEON,
    ISA_NEON_DOTPROD,
    ISA_AVX2,
    ISA_AVX_VNNI,
    ISA_AVX512,
    ISA_AVX512_VNNI,
    ISA_AVX512_BF16,
    ISA_AMX,
    ISA_COUNT
} cpu_isa;

/* Whether it differs from the set that it extends only in its tiles for narrow weights. */
static inline bool isa_is_extension(cpu_isa isa) {
    return isa == ISA_NEON_DOTPROD || isa == ISA_AVX_VNNI || isa == ISA_AVX512_VNNI ||
           isa == ISA_AVX512_BF16 || isa == ISA_AMX;
}

/* NULL if this machine or this build lacks the instruction set. */
const backend *cpu_backend_for(cpu_isa isa);

/* The best that the machine has, capped by RUSHLIGHT_ISA. An unknown name there is RUSH_INVALID. */
status cpu_backend(const backend **result);

/* OpenMP's thread count for the calling thread; 1 in a forked child, where its pool is gone. */
int cpu_default_threads(void);

/* Sets that count, and returns what it was. */
int cpu_swap_default_threads(int threads);

/* `wanted`, or 1 in a forked child. */
int cpu_usable_threads(int wanted);

/* Calls `run` once for each share, on the default count of threads. For work outside any plan. */
void cpu_share_out(void (*run)(const void *params, int64_t share, int64_t shares),
                   const void *params);

#endif
