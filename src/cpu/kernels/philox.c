/* Counter-based random numbers: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011). */
#include "cpu/kernels/install.h"
#include "cpu/kernels/vec_math.h"

enum { ROUNDS = 10, COUNTERS = RANDOM_BLOCK_WORDS / 4, PAIRS = RANDOM_BLOCK_WORDS / 2 };

/* Word k of counter i lands at k * COUNTERS + i, so that the loop over counters vectorises. */
static void random_words(uint64_t seed, uint64_t stream, uint64_t block, uint32_t *words) {
    uint64_t first = block * COUNTERS;
    for (uint32_t i = 0; i < COUNTERS; i++) {
        uint32_t a = (uint32_t)first + i;
        uint32_t b = (uint32_t)(first >> 32);
        uint32_t c = (uint32_t)stream;
        uint32_t d = (uint32_t)(stream >> 32);
        UNROLL
        for (uint32_t round = 0; round < ROUNDS; round++) {
            uint64_t left = (uint64_t)a * 0xd2511f53U;
            uint64_t right = (uint64_t)c * 0xcd9e8d57U;
            a = (uint32_t)(right >> 32) ^ b ^ ((uint32_t)seed + round * 0x9e3779b9U);
            b = (uint32_t)right;
            c = (uint32_t)(left >> 32) ^ d ^ ((uint32_t)(seed >> 32) + round * 0xbb67ae85U);
            d = (uint32_t)left;
        }
        uint32_t *column = words + i;
        column[0] = a;
        column[COUNTERS] = b;
        column[PAIRS] = c;
        column[PAIRS + COUNTERS] = d;
    }
}

ALWAYS_INLINE vec uniform_from(const uint32_t *words) {
    vec_bits bits;
    memcpy(&bits, words, sizeof bits);
    return __builtin_convertvector((vec_int)(bits >> 8), vec) * 0x1p-24F;
}

/* Normal draws come in pairs, by the Box-Muller transform. */
static void random_floats(opcode op, const uint32_t *words, float *draws) {
    for (int i = 0; i < PAIRS; i += VEC_LANES) {
        vec first = uniform_from(words + i);
        vec second = uniform_from(words + PAIRS + i);
        if (op == OP_NORMAL) {
            vec radius = vec_sqrt(-2.0F * vec_log(1.0F - first));
            vec angle = second * (float)(2 * M_PI);
            first = radius * vec_cos(angle);
            second = radius * vec_sin(angle);
        }
        vec_store(draws + i, first);
        vec_store(draws + PAIRS + i, second);
    }
}

void KERNEL(install_random)(kernel_table *table) {
    table->random_words = random_words;
    table->random_floats = random_floats;
}
