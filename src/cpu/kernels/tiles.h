/* What the dense kernels of one instruction set share: the tile's shape, and finishing a sum. */
#ifndef RUSH_CPU_KERNELS_TILES_H
#define RUSH_CPU_KERNELS_TILES_H

#include "cpu/dense_kernels.h"
#include "cpu/kernels/vec.h"

/* The sums take three quarters of the registers, which leaves a row of the panel and a broadcast.
 */
enum { TILE_ROWS = 6, TILE_VECTORS = VEC_REGISTERS / 8, TILE_COLUMNS = TILE_VECTORS * VEC_LANES };

enum { WIDE_COLUMNS = TILE_COLUMNS > 2 * LINE_FLOATS ? TILE_COLUMNS : 2 * LINE_FLOATS };

#define NEVER_INLINE __attribute__((noinline))

/* Before a loop that would gain nothing but bulk from being unrolled. */
#define ROLLED _Pragma("GCC unroll 1")

/* *sum += a * b, in place and in the order written. Left to itself, GCC moves the sums of an
 * unrolled tile from register to register, and spills some. */
ALWAYS_INLINE void accumulate(vec *sum, vec a, vec b) {
#if defined(KERNELS_AVX2) || (defined(KERNELS_AVX512) && defined(__AVX512F__))
    vec held = *sum;
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
    *sum = held;
#elif defined(KERNELS_NEON)
    *sum = multiply_add_in_place(*sum, a, b);
#else
    *sum = vec_fma(a, b, *sum);
#endif
}

/* Keeps GCC from loading `v` again at each use. */
ALWAYS_INLINE vec in_register(vec v) {
#if defined(KERNELS_AVX2) || (defined(KERNELS_AVX512) && defined(__AVX512F__))
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Into the second-level cache, so as not to push out what is in use. */
ALWAYS_INLINE void fetch_far(const void *address) {
    __builtin_prefetch(address, 0, 2);
}

/* Takes the line from other cores' caches now, so that a later store need not wait for that. */
ALWAYS_INLINE void fetch_to_write(const void *address) {
#if defined(KERNELS_AVX2) || defined(KERNELS_AVX512)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* Finishes `count` sums that start at that row and column. */
ALWAYS_INLINE vec finish_vector(const finish *f, vec sum, int64_t row, int64_t column,
                                int64_t count) {
    if (f->bias)
        sum += vec_load_up_to(f->bias + column, count);
    if (f->scale)
        sum = vec_fma(sum, vec_load_up_to(f->scale + column, count),
                      vec_load_up_to(f->shift + column, count));
    if (f->residual)
        sum += vec_load_up_to(f->residual + row * f->residual_stride + column, count);
    if (f->has_low)
        sum = vec_max_fast(vec_broadcast(f->low), sum);
    if (f->has_high)
        sum = vec_min_fast(vec_broadcast(f->high), sum);
    return sum;
}

/* The same for `rows` rows of `vectors` whole vectors, testing for each term once. */
ALWAYS_INLINE void finish_tile(const finish *f, vec *sums, int rows, int vectors, int64_t row,
                               int64_t column) {
    if (f->bias) {
        UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] += vec_load(f->bias + column + i % vectors * VEC_LANES);
    }
    if (f->scale) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            vec scale = vec_load(f->scale + column + v * VEC_LANES);
            vec shift = vec_load(f->shift + column + v * VEC_LANES);
            UNROLL
            for (int r = 0; r < rows; r++)
                sums[r * vectors + v] = vec_fma(sums[r * vectors + v], scale, shift);
        }
    }
    if (f->residual) {
        const float *residual = f->residual + row * f->residual_stride + column;
        UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] +=
                vec_load(residual + i / vectors * f->residual_stride + i % vectors * VEC_LANES);
    }
    if (f->has_low) {
        UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] = vec_max_fast(vec_broadcast(f->low), sums[i]);
    }
    if (f->has_high) {
        UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] = vec_min_fast(vec_broadcast(f->high), sums[i]);
    }
}

extern const dense_kernels KERNEL(dense_kernels);
extern const struct winograd_kernels KERNEL(winograd_kernels);

void KERNEL(dense_multiply)(const block_product *p);
void KERNEL(dense_dot)(const block_product *p);
void KERNEL(dense_stream_rows)(const block_product *p);
void KERNEL(dense_stream_panels)(const block_product *p);
void KERNEL(dense_stream_columns)(const block_product *p);
void KERNEL(dense_finish)(const finish *f, float *block, int64_t stride, int64_t rows,
                          int64_t columns);
void KERNEL(dense_pack)(const strided_matrix *from, float *panels, int64_t stride,
                        int64_t panel_stride);
void KERNEL(dense_turn)(const strided_matrix *from, float *rows, int64_t stride);
bool KERNEL(dense_vanishes)(const float *x, int64_t count, float factor);
void KERNEL(dense_add)(float *to, const float *from, int64_t count);
void KERNEL(dense_depthwise)(const depthwise_row *row);
void KERNEL(dense_add_products)(const pixel_products *p);
void KERNEL(dense_softmax_step)(const score_rows *s);
void KERNEL(dense_add_mask)(float *scores, int64_t count, float scale, const float *mask);
void KERNEL(dense_keep_mask)(float *scores, int64_t count, float scale, const uint8_t *mask);
void KERNEL(dense_drop)(float *weights, int64_t count, const uint8_t *kept);
void KERNEL(dense_score_gradient)(float *weights, float *gradient, int64_t count, float share,
                                  float scale);
void KERNEL(dense_scale)(float *to, const float *from, int64_t count, float factor);
add_rows_fn KERNEL(dense_add_real_rows), KERNEL(dense_add_integer_rows);

#endif
