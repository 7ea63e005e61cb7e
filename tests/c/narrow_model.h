/* VNNI, AVX512-BF16 and AMX in scalar C, written from the operations in Intel's manual.
 *
 * RUSH_EMULATE_AVX512 puts this ahead of the kernels that use them. Where a processor would fault,
 * the model traps. Memory is touched exactly where the instruction would, for a sanitizer to see.
 */
#ifndef RUSH_TESTS_NARROW_MODEL_H
#define RUSH_TESTS_NARROW_MODEL_H

#include "avx512_model.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* These do all the multiplying of a test, and the rest of the build is hardly optimised. */
#if defined(__clang__)
#define QUICK_MODEL MODEL
#else
#define QUICK_MODEL MODEL __attribute__((optimize("O3")))
#endif

#define MODEL_PART static inline __attribute__((always_inline))

MODEL_PART void fault_unless(bool holds) {
    if (!holds)
        __builtin_trap();
}

/* The bf16 instructions read and write subnormals as zero, whatever MXCSR says. */
MODEL_PART float flushed(float x) {
    return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x;
}

MODEL_PART float bf16_half(uint32_t pair, int index) {
    const union {
        uint32_t bits;
        float x;
    } widened = {index == 0 ? pair << 16 : pair & 0xffff0000U};
    return flushed(widened.x);
}

MODEL_PART float add_bf16_product(float sum, uint32_t a, uint32_t b, int index) {
    return flushed(__builtin_fmaf(bf16_half(a, index), bf16_half(b, index), flushed(sum)));
}

MODEL_PART uint32_t byte_products(uint32_t unsigned_bytes, uint32_t signed_bytes) {
    int32_t sum = 0;
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int32_t)(unsigned_bytes >> shift & 0xffU) *
               ((int32_t)(signed_bytes << (24 - shift)) >> 24);
    return (uint32_t)sum;
}

/* ---- Vectors. */

typedef uint32_t words_256 __attribute__((vector_size(32)));
typedef uint32_t words_512 __attribute__((vector_size(64)));

QUICK_MODEL __m256i model_dpbusd_256(words_256 sums, words_256 a, words_256 b) {
    for (int lane = 0; lane < 8; lane++)
        sums[lane] += byte_products(a[lane], b[lane]);
    return (__m256i)sums;
}

QUICK_MODEL __m512i model_dpbusd_512(words_512 sums, words_512 a, words_512 b) {
    for (int lane = 0; lane < 16; lane++)
        sums[lane] += byte_products(a[lane], b[lane]);
    return (__m512i)sums;
}

QUICK_MODEL __m512 model_dpbf16_ps(__m512 sums, words_512 a, words_512 b) {
    for (int lane = 0; lane < 16; lane++) {
        const float upper = add_bf16_product(sums[lane], a[lane], b[lane], 1);
        sums[lane] = add_bf16_product(upper, a[lane], b[lane], 0);
    }
    return sums;
}

#undef __m512bh
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_dpbf16_ps
#undef _mm512_dpbusd_epi32

#define __m512bh words_512
#define _mm256_dpbusd_avx_epi32(sums, a, b) \
    model_dpbusd_256((words_256)(sums), (words_256)(a), (words_256)(b))
#define _mm512_dpbf16_ps model_dpbf16_ps
#define _mm512_dpbusd_epi32(sums, a, b) \
    model_dpbusd_512((words_512)(sums), (words_512)(a), (words_512)(b))

/* ---- Tiles, in palette 1. */

enum { MODEL_TILES = 8, MODEL_ROWS = 16, MODEL_ROW_BYTES = 64, MODEL_WORDS = 16 };

typedef struct model_tile {
    int rows, row_bytes; /* zero unless it is configured */
    union {
        uint32_t words[MODEL_ROWS][MODEL_WORDS];
        float floats[MODEL_ROWS][MODEL_WORDS];
    };
} model_tile;

static _Thread_local model_tile model_tiles[MODEL_TILES];

MODEL void model_tile_release(void) {
    memset(model_tiles, 0, sizeof model_tiles);
}

/* #GP for another palette, a reserved byte that is not zero, or a tile that is too large or has
 * only one of its sizes. A start_row is legal, but only for a handler of interrupts to set. */
MODEL void model_tile_loadconfig(const void *configuration) {
    uint8_t bytes[64];
    memcpy(bytes, configuration, sizeof bytes);
    model_tile_release();
    if (bytes[0] == 0)
        return;
    fault_unless(bytes[0] == 1);
    for (int i = 1; i < 64; i++)
        fault_unless(bytes[i] == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56));
    for (int i = 0; i < MODEL_TILES; i++) {
        model_tile *t = &model_tiles[i];
        t->row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
        t->rows = bytes[48 + i];
        fault_unless(t->rows <= MODEL_ROWS && t->row_bytes <= MODEL_ROW_BYTES);
        fault_unless((t->rows == 0) == (t->row_bytes == 0));
    }
}

/* #UD for a tile that is not configured, or, but for tilezero, whose rows are not whole words. */
MODEL model_tile *usable_tile(int number, bool needs_words) {
    fault_unless(number >= 0 && number < MODEL_TILES && model_tiles[number].rows > 0);
    fault_unless(!needs_words || model_tiles[number].row_bytes % 4 == 0);
    return &model_tiles[number];
}

MODEL void model_tile_zero(int number) {
    memset(usable_tile(number, false)->words, 0, sizeof model_tiles[0].words);
}

MODEL void model_tile_load(int number, const void *base, int64_t stride) {
    model_tile *t = usable_tile(number, true);
    model_tile_zero(number);
    for (int row = 0; row < t->rows; row++)
        memcpy(t->words[row], (const char *)base + row * stride, (size_t)t->row_bytes);
}

MODEL void model_tile_store(int number, void *base, int64_t stride) {
    const model_tile *t = usable_tile(number, true);
    for (int row = 0; row < t->rows; row++)
        memcpy((char *)base + row * stride, t->words[row], (size_t)t->row_bytes);
}

/* #UD unless the three are distinct, and their shapes make a product. */
MODEL void check_tile_product(const model_tile *c, const model_tile *a, const model_tile *b) {
    fault_unless(c != a && c != b && a != b);
    fault_unless(c->rows == a->rows && c->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows);
}

/* The even products and the odd ones are summed apart, and only then join the earlier sums. */
QUICK_MODEL void model_tile_dpbf16ps(model_tile *c, const model_tile *a, const model_tile *b) {
    check_tile_product(c, a, b);
    for (int m = 0; m < c->rows; m++) {
        float even[MODEL_WORDS] = {0};
        float odd[MODEL_WORDS] = {0};
        for (int k = 0; k < b->rows; k++) {
            for (int n = 0; n < MODEL_WORDS; n++) {
                even[n] = add_bf16_product(even[n], a->words[m][k], b->words[k][n], 0);
                odd[n] = add_bf16_product(odd[n], a->words[m][k], b->words[k][n], 1);
            }
        }
        for (int n = 0; n < c->row_bytes / 4; n++)
            c->floats[m][n] = flushed(flushed(c->floats[m][n]) + flushed(even[n] + odd[n]));
    }
}

QUICK_MODEL void model_tile_dpbusd(model_tile *c, const model_tile *a, const model_tile *b) {
    check_tile_product(c, a, b);
    for (int m = 0; m < c->rows; m++)
        for (int k = 0; k < b->rows; k++)
            for (int n = 0; n < c->row_bytes / 4; n++)
                c->words[m][n] += byte_products(a->words[m][k], b->words[k][n]);
}

#undef _tile_dpbf16ps
#undef _tile_dpbusd
#undef _tile_loadd
#undef _tile_stored
#undef _tile_stream_loadd
#undef _tile_zero

#define _tile_dpbf16ps(c, a, b) \
    model_tile_dpbf16ps(usable_tile(c, true), usable_tile(a, true), usable_tile(b, true))
#define _tile_dpbusd(c, a, b) \
    model_tile_dpbusd(usable_tile(c, true), usable_tile(a, true), usable_tile(b, true))
#define _tile_loadconfig model_tile_loadconfig
#define _tile_loadd model_tile_load
#define _tile_release model_tile_release
#define _tile_stored model_tile_store
#define _tile_stream_loadd model_tile_load
#define _tile_zero model_tile_zero

#endif
