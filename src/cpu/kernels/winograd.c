/* The transforms of Winograd's method: of pixels and weights to points, and of sums back. */
#include "cpu/kernels/winograd_points.h"

enum { TAPS_MAX = 5 };

/* The transforms store so much that the processor runs only a little ahead of them. So they fetch
 * what they will meet next, which may lie in another core's cache. */
ALWAYS_INLINE void fetch_pair(const float *pair) {
    UNROLL
    for (int i = 0; i < PAIR; i += LINE_FLOATS)
        __builtin_prefetch(pair + i);
}

ALWAYS_INLINE void transform_pixels(const vec d[PATCH], vec out[PATCH]) {
    vec near_even = minus(d[4], FAR2, d[2]);
    vec near_odd = minus(d[3], FAR2, d[1]);
    vec far_even = minus(d[4], NEAR2, d[2]);
    vec far_odd = minus(d[3], NEAR2, d[1]);
    out[0] = plus(minus(d[4], NEAR2 + FAR2, d[2]), NEAR2 * FAR2, d[0]);
    out[1] = plus(near_even, NEAR, near_odd);
    out[2] = minus(near_even, NEAR, near_odd);
    out[3] = plus(far_even, FAR, far_odd);
    out[4] = minus(far_even, FAR, far_odd);
    out[5] = plus(minus(d[5], NEAR2 + FAR2, d[3]), NEAR2 * FAR2, d[1]);
}

/* `vectors` vectors of channels, of which the last has `count`. What is transformed after them lies
 * `next` floats from each pixel. */
ALWAYS_INLINE void transform_patch(const float *const *pixels, int64_t channel, int vectors,
                                   int64_t count, int64_t next, const winograd_points *to) {
    float *points = channel_place(to, channel);
    const int32_t *rows = to->rows;
    const int64_t row_stride = to->row_stride;
    vec half[PATCH][PAIR_VECTORS][PATCH];
    ROLLED
    for (int x = 0; x < PATCH; x++) {
        /* The next patch starts on pixels of this one. */
        if (x >= 2 || next == channel + PAIR) {
            UNROLL
            for (int y = 0; y < PATCH; y++)
                fetch_pair(pixels[y * PATCH + x] + next);
        }
        UNROLL
        for (int v = 0; v < vectors; v++) {
            vec column[PATCH];
            vec out[PATCH];
            UNROLL
            for (int y = 0; y < PATCH; y++)
                column[y] = vec_load_up_to(pixels[y * PATCH + x] + channel + v * VEC_LANES,
                                           v == vectors - 1 ? count : VEC_LANES);
            transform_pixels(column, out);
            UNROLL
            for (int y = 0; y < PATCH; y++)
                half[y][v][x] = out[y];
        }
    }
    ROLLED
    for (int y = 0; y < PATCH; y++) {
        vec out[PAIR_VECTORS][PATCH];
        UNROLL
        for (int v = 0; v < vectors; v++)
            transform_pixels(half[y][v], out[v]);
        UNROLL
        for (int x = 0; x < PATCH; x++) {
            float *point = points + rows[y * PATCH + x] * row_stride;
            UNROLL
            for (int v = 0; v < vectors; v++)
                vec_store(point + v * VEC_LANES, out[v][x]);
        }
    }
}

static void transform_input(const float *const *pixels, int64_t channels, int64_t next_patch,
                            const winograd_points *to) {
    int64_t channel = 0;
    for (; channel + PAIR <= channels; channel += PAIR)
        transform_patch(pixels, channel, PAIR_VECTORS, VEC_LANES,
                        channel + PAIR < channels ? channel + PAIR : next_patch, to);
    if (channels - channel > VEC_LANES)
        transform_patch(pixels, channel, PAIR_VECTORS, (channels - channel) % VEC_LANES, next_patch,
                        to);
    else if (channel < channels)
        transform_patch(pixels, channel, 1, channels - channel, next_patch, to);
}

/* Evaluates the windows of two vectors of columns, `gap` apart, down at `at` and then across at
 * every point. Returns where the next row of points goes. */
ALWAYS_INLINE float *evaluate_row(const winograd_windows *from, const float *window, int64_t gap,
                                  int64_t down, int across, float at, float *points,
                                  int64_t point_stride) {
    const int vectors = PAIR_VECTORS;
    vec g[PAIR_VECTORS][TAPS_MAX] = {0};
    const float *taps = window + (down - 1) * from->down_stride;
    for (int64_t y = 0; y < down; y++, taps -= from->down_stride) {
        UNROLL
        for (int i = 0; i < across * vectors; i++) {
            const int x = i / vectors;
            const int v = i % vectors;
            const vec tap = vec_load(taps + x * from->across_stride + v * gap);
            g[v][x] = y == 0 ? tap : plus(tap, at, g[v][x]);
        }
    }
    const int stored = across == 1 ? 1 : PATCH;
    vec out[PAIR_VECTORS][PATCH];
    UNROLL
    for (int v = 0; v < vectors; v++)
        evaluate(g[v], across, out[v]);
    UNROLL
    for (int x = 0; x < stored; x++, points += point_stride) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            vec_store(points + v * VEC_LANES, out[v][x]);
    }
    return points;
}

ALWAYS_INLINE void evaluate_windows(winograd_windows from, int64_t down, int across,
                                    winograd_weights to) {
    /* Columns that the panel lacks repeat its last vector. */
    const int64_t last_vector = (from.columns - 1) / VEC_LANES * VEC_LANES;
    const int64_t stride = across > 1 ? to.across_stride : to.down_stride;
    ROLLED
    for (int64_t c = 0; c < from.channels; c++) {
        ROLLED
        for (int64_t j = 0; j < to.width; j += PAIR) {
            const float *window = from.data + c * from.channel_stride + smaller_of(j, last_vector);
            const int64_t gap = j < last_vector ? VEC_LANES : 0;
            float *points = to.data + c * to.width + j;
            for (int64_t y = 0; y < down; y++) {
                UNROLL
                for (int x = 0; x < across; x++)
                    fetch_pair(window + 2 * from.channel_stride + y * from.down_stride +
                               x * from.across_stride);
            }
            /* Zero picks the first row of taps, and infinity the last. */
            points = evaluate_row(&from, window, gap, 1, across, 0, points, stride);
            if (down == 1)
                continue;
            ROLLED
            for (int i = 1; i < PATCH - 1; i++)
                points =
                    evaluate_row(&from, window, gap, down, across, finite_point(i), points, stride);
            evaluate_row(&from, window + (down - 1) * from.down_stride, gap, 1, across, 0, points,
                         stride);
        }
    }
}

static void transform_weights(const winograd_windows *from, const winograd_weights *to) {
    const int64_t down = from->taps_down;
    const int64_t across = from->taps_across;
    /* The usual windows, of 3 x 3 and of its first phase at stride 2, are unrolled both ways. */
    if (down == 3 && across == 3)
        evaluate_windows(*from, 3, 3, *to);
    else if (down == 2 && across == 2)
        evaluate_windows(*from, 2, 2, *to);
    else if (across == 1)
        evaluate_windows(*from, down, 1, *to);
    else if (across == 2)
        evaluate_windows(*from, down, 2, *to);
    else if (across == 3)
        evaluate_windows(*from, down, 3, *to);
    else if (across == 4)
        evaluate_windows(*from, down, 4, *to);
    else
        evaluate_windows(*from, down, TAPS_MAX, *to);
}

ALWAYS_INLINE vec times(float factor, vec x) {
    return x * factor;
}

/* Pixel i is the sum of each point's share times its i-th power. */
ALWAYS_INLINE void interpolate(const vec m[PATCH], int size, vec out[WINOGRAD_TILE_MAX]) {
    const vec near_even = (m[1] + m[2]) * NEAR_FACTOR;
    const vec near_odd = (m[1] - m[2]) * (NEAR * NEAR_FACTOR);
    const vec far_even = m[3] + m[4];
    const vec far_odd = m[3] - m[4];
    out[0] = plus(plus(near_even, FAR_FACTOR, far_even), ZERO_FACTOR, m[0]);
    out[1] = plus(size == 2 ? vec_add(near_odd, m[5]) : near_odd, FAR * FAR_FACTOR, far_odd);
    out[2] = plus(size == 3 ? plus(m[5], NEAR2, near_even) : times(NEAR2, near_even),
                  FAR2 * FAR_FACTOR, far_even);
    out[3] = plus(size == 4 ? plus(m[5], NEAR2, near_odd) : times(NEAR2, near_odd),
                  FAR * FAR2 * FAR_FACTOR, far_odd);
    out[4] = plus(plus(m[5], NEAR2 * NEAR2, near_even), FAR2 * FAR2 * FAR_FACTOR, far_even);
}

typedef vec tile_pixels[WINOGRAD_TILE_MAX][WINOGRAD_TILE_MAX];

/* For a tile or a vector that is not whole. */
static NEVER_INLINE void store_ragged(const winograd_result *r, const winograd_tile *t,
                                      tile_pixels pixels, int64_t column) {
    const finish f = r->finish;
    const int64_t count = r->columns - column;
    for (int64_t y = t->first_y, start = t->pixel; y < t->end_y; y++, start += r->line) {
        ROLLED
        for (int64_t x = t->first_x, row = start; x < t->end_x; x++, row++)
            vec_store_up_to(r->y + row * r->stride + column,
                            finish_vector(&f, pixels[y][x], row, column, count), count);
    }
}

/* Interpolates a vector of a tile's columns, and returns the sum of its pixels. */
ALWAYS_INLINE vec interpolate_vector(const winograd_result *r, const winograd_tile *t, int size,
                                     int64_t column, bool is_whole) {
    vec half[WINOGRAD_TILE_MAX][PATCH];
    const float *sums = r->sums + column;
    UNROLL
    for (int x = 0; x < PATCH; x++) {
        vec m[PATCH];
        vec out[WINOGRAD_TILE_MAX];
        UNROLL
        for (int y = 0; y < PATCH; y++)
            m[y] = vec_load(sums + t->rows[y * PATCH + x] * r->sum_stride);
        interpolate(m, size, out);
        UNROLL
        for (int y = 0; y < size; y++)
            half[y][x] = out[y];
    }
    finish f = r->finish;
    vec total = vec_zero();
    tile_pixels pixels;
    UNROLL
    for (int y = 0; y < size; y++) {
        vec line[WINOGRAD_TILE_MAX];
        interpolate(half[y], size, line);
        vec sum = line[0];
        UNROLL
        for (int x = 1; x < size; x++)
            sum += line[x];
        total += sum;
        if (!is_whole) {
            UNROLL
            for (int x = 0; x < size; x++)
                pixels[y][x] = line[x];
            continue;
        }
        const int64_t row = t->pixel + y * r->line;
        finish_tile(&f, line, size, 1, row, column);
        float *to = r->y + row * r->stride + column;
        UNROLL
        for (int x = 0; x < size; x++, to += r->stride)
            vec_store(to, line[x]);
    }
    if (!is_whole)
        store_ragged(r, t, pixels, column);
    return total;
}

/* Keeps GCC from working out every address ahead of a loop, and then spilling them. */
ALWAYS_INLINE const void *unknown(const void *address) {
    __asm__ volatile("" : "+r"(address));
    return address;
}

ALWAYS_INLINE void fetch_tile(const winograd_result *r, const winograd_tile *t, int size,
                              int64_t column) {
    const int64_t stride = r->stride;
    const int64_t residual_stride = r->finish.residual_stride;
    const float *residual = r->finish.residual;
    ROLLED
    for (int64_t y = 0, row = t->pixel; y < size; y++, row += r->line) {
        UNROLL
        for (int x = 0; x < size; x++)
            fetch_to_write(r->y + (row + x) * stride + column);
        if (!residual)
            continue;
        UNROLL
        for (int x = 0; x < size; x++)
            __builtin_prefetch(residual + (row + x) * residual_stride + column);
    }
}

ALWAYS_INLINE bool interpolate_tile(const winograd_result *r, const winograd_tile *t, int size) {
    const bool is_whole = t->end_y - t->first_y == size && t->end_x - t->first_x == size;
    vec zero_unless_infinite = vec_zero();
    ROLLED
    for (int64_t column = 0; column < r->columns; column += VEC_LANES) {
        if (column % LINE_FLOATS == 0)
            fetch_tile(r, t + 1, size, column);
        const vec total = interpolate_vector(unknown(r), unknown(t), size, column,
                                             is_whole && column + VEC_LANES <= r->columns);
        zero_unless_infinite = plus(zero_unless_infinite, 0, total);
    }
    return !mask_any(vec_is_nan(zero_unless_infinite));
}

static bool transform_output(const winograd_result *r, const winograd_tile *t) {
    switch (r->tile_size) {
    case 2: return interpolate_tile(r, t, 2);
    case 3: return interpolate_tile(r, t, 3);
    case 4: return interpolate_tile(r, t, 4);
    default: return interpolate_tile(r, t, WINOGRAD_TILE_MAX);
    }
}

const winograd_kernels KERNEL(winograd_kernels) = {
    .pair = PAIR,
    .input = transform_input,
    .weights = transform_weights,
    .multiply = KERNEL(winograd_multiply),
    .multiply_windows = VEC_REGISTERS >= 32 ? KERNEL(winograd_multiply_windows) : NULL,
    .output = transform_output,
    .spread = KERNEL(winograd_spread),
    .gather = KERNEL(winograd_gather),
};
