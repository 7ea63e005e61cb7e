/* What the narrow kernels of one instruction set share: fetching ahead, and storing sums. */
#ifndef RUSH_CPU_KERNELS_NARROW_H
#define RUSH_CPU_KERNELS_NARROW_H

#include "cpu/kernels/tiles.h"
#include "cpu/kernels/vec_narrow.h"
#include "cpu/narrow_kernels.h"

/* For tiles in vector registers. A step is as large as one of the f32 tile's. */
#if defined(KERNELS_AVX512)
enum { NARROW_BLOCK_STEPS = 384, NARROW_BLOCK_ROWS = 258 };
#else
enum { NARROW_BLOCK_STEPS = 384, NARROW_BLOCK_ROWS = 132 };
#endif

/* Keeps a sum in its register, and its additions in the order written. */
ALWAYS_INLINE vec pinned(vec sum) {
#if defined(KERNELS_AVX2) || defined(NARROW_AVX512)
    __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}

ALWAYS_INLINE void fetch_some(lookahead *ahead) {
    for (int64_t lines = ahead->lines; lines > 0 && ahead->runs > 0;) {
        const int64_t end = smaller_of(ahead->run_bytes, ahead->done + lines * LINE_BYTES);
        int64_t at = ahead->done;
        ROLLED
        for (; at < end; at += LINE_BYTES, lines--)
            fetch_far(ahead->run + at);
        ahead->done = at;
        if (at >= ahead->run_bytes) {
            ahead->run += ahead->stride;
            ahead->runs--;
            ahead->done = 0;
        }
    }
}

/* Fetches what store_sums will touch for those rows. */
ALWAYS_INLINE void fetch_result(const panel_product *p, int64_t row, int64_t rows, int vectors) {
    const float *residual = p->finish ? p->finish->residual : NULL;
    ROLLED
    for (int64_t r = row; r < row + rows; r++) {
        UNROLL
        for (int j = 0; j < vectors * VEC_LANES; j += LINE_FLOATS) {
            fetch_to_write(p->c + r * p->c_stride + j);
            if (residual)
                __builtin_prefetch(residual + r * p->finish->residual_stride + j);
        }
    }
}

/* The bits of `sums` are i32 if the left operand's are integers. */
ALWAYS_INLINE void settle_sums(const panel_product *p, row_form left, vec *sums, int vectors,
                               int64_t row, int64_t column, int64_t count) {
    const bool integers = row_is_bytes(left) || left == ROW_LEVELS_I16;
    if (p->accumulates) {
        const float *c = p->c + row * p->c_stride + column;
        UNROLL
        for (int v = 0; v < vectors; v++) {
            const vec earlier = vec_load_up_to(c + v * VEC_LANES, count);
            if (integers)
                sums[v] = (vec)((vec_bits)sums[v] + (vec_bits)earlier);
            else
                sums[v] += earlier;
        }
    }
    if (row_is_bytes(left) && p->column_sums) {
        const uint32_t zero = (uint32_t)zero_byte(left, p->grids[row]);
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[v] = (vec)((vec_bits)sums[v] -
                            zero * vec_load_words(p->column_sums + column + v * VEC_LANES));
    }
    if ((integers || left == ROW_LEVELS_F32) && p->is_last) {
        const vec scale = vec_broadcast(p->grids[row].scale);
        UNROLL
        for (int v = 0; v < vectors; v++) {
            if (integers)
                sums[v] = __builtin_convertvector((vec_int)sums[v], vec);
            sums[v] *= scale;
            if (p->column_scales)
                sums[v] *= vec_load_up_to(p->column_scales + column + v * VEC_LANES, count);
        }
    }
}

/* Takes a tile's sums, `vectors` to a row, from memory to their place in the result. */
ALWAYS_INLINE void store_sums(const panel_product *product, row_form left, const vec *tile_sums,
                              int vectors, int64_t row, int64_t rows) {
    const panel_product p = *product; /* which no store can then change */
    float *c = p.c + row * p.c_stride;
    ROLLED
    for (const int64_t end = row + rows; row < end; row++, c += p.c_stride, tile_sums += vectors) {
        vec sums[TILE_VECTORS];
        if (p.columns == vectors * VEC_LANES) {
            UNROLL
            for (int v = 0; v < vectors; v++)
                sums[v] = tile_sums[v];
            settle_sums(&p, left, sums, vectors, row, 0, VEC_LANES);
            if (p.finish)
                finish_tile(p.finish, sums, 1, vectors, row, 0);
            UNROLL
            for (int v = 0; v < vectors; v++)
                vec_store(c + v * VEC_LANES, sums[v]);
            continue;
        }
        ROLLED
        for (int64_t column = 0; column < p.columns; column += VEC_LANES) {
            const int64_t count = p.columns - column;
            vec sum = tile_sums[column / VEC_LANES];
            settle_sums(&p, left, &sum, 1, row, column, count);
            if (p.finish)
                sum = finish_vector(p.finish, sum, row, column, count);
            vec_store_up_to(c + column, sum, count);
        }
    }
}

extern const narrow_tile KERNEL(f16_tile), KERNEL(bf16_tile), KERNEL(i8_tile);

row_grid KERNEL(narrow_round_row)(row_form form, void *to, const float *from, int64_t count,
                                  int64_t padded);
void KERNEL(narrow_pack)(const packing *p);
void KERNEL(narrow_sum_columns)(const narrow_tile *t, uint32_t *panel, int64_t steps);
void KERNEL(narrow_by_columns)(const few_rows *p);
void KERNEL(narrow_by_rows)(const few_rows *p);

#endif
