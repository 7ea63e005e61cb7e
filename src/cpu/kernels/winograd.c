/* The transforms of Winograd's method: of pixels and weights to points, and of sums back. */
#include "cpu/kernels/winograd_points.h"

#include <math.h>

enum { TAPS_MAX = 5, INPUT_VECTORS = VEC_LANES < LINE_FLOATS ? 2 : 1 };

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

/* `vectors` vectors of channels, of which the last has `count`. */
ALWAYS_INLINE void transform_patch(const float *const *pixels, int64_t channel, int vectors,
                                   int64_t count, const winograd_points *to) {
    float *points = channel_place(to, channel);
    const int32_t *lines = to->lines;
    vec half[PATCH][INPUT_VECTORS][PATCH];
    ROLLED
    for (int x = 0; x < PATCH; x++) {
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
        vec out[INPUT_VECTORS][PATCH];
        UNROLL
        for (int v = 0; v < vectors; v++)
            transform_pixels(half[y][v], out[v]);
        UNROLL
        for (int x = 0; x < PATCH; x++) {
            float *point = points + (int64_t)lines[y * PATCH + x] * LINE_FLOATS;
            __builtin_prefetch(point + 2 * LINE_FLOATS); /* for a later tile */
            UNROLL
            for (int v = 0; v < vectors; v++)
                vec_store(point + v * VEC_LANES, out[v][x]);
        }
    }
}

static void transform_input(const float *const *pixels, int64_t channels,
                            const winograd_points *to) {
    const int64_t together = (int64_t)INPUT_VECTORS * VEC_LANES;
    int64_t channel = 0;
    for (; channel + together <= channels; channel += together)
        transform_patch(pixels, channel, INPUT_VECTORS, VEC_LANES, to);
    if (INPUT_VECTORS > 1 && channels - channel > VEC_LANES)
        transform_patch(pixels, channel, INPUT_VECTORS, (channels - channel) % VEC_LANES, to);
    else if (channel < channels)
        transform_patch(pixels, channel, 1, channels - channel, to);
}

/* A polynomial's values at every point. */
ALWAYS_INLINE void evaluate(const vec *g, int taps, vec out[PATCH]) {
    out[0] = g[0];
    out[PATCH - 1] = g[taps - 1];
    UNROLL
    for (int pair = 0; pair < 2 && taps > 1; pair++) {
        const float at = pair == 0 ? NEAR : FAR;
        vec parts[2] = {g[(taps - 1) & -2], g[(taps - 2) | 1]};
        UNROLL
        for (int i = taps - 3; i >= 0; i--)
            parts[i % 2] = plus(g[i], at * at, parts[i % 2]);
        out[1 + 2 * pair] = plus(parts[0], at, parts[1]);
        out[2 + 2 * pair] = minus(parts[0], at, parts[1]);
    }
}

/* Evaluates down each window at `at`, and then across at every point. */
ALWAYS_INLINE void evaluate_windows(winograd_windows w, int64_t down, int across, float at,
                                    float *points) {
    /* Columns that the panel lacks repeat its last vector. */
    const int64_t last_vector = (w.columns - 1) / VEC_LANES * VEC_LANES;
    const int stored = across == 1 ? 1 : PATCH;
    const float *lowest = w.data + (down - 1) * w.down_stride;
    ROLLED
    for (int64_t c = 0; c < w.channels; c++, lowest += w.channel_stride, points += POINT_ROW) {
        vec g[POINT_VECTORS][TAPS_MAX] = {0};
        const float *taps = lowest;
        for (int64_t y = 0; y < down; y++, taps -= w.down_stride) {
            UNROLL
            for (int i = 0; i < across * POINT_VECTORS; i++) {
                const int x = i / POINT_VECTORS;
                const int v = i % POINT_VECTORS;
                const vec tap =
                    vec_load(taps + x * w.across_stride + smaller_of(v * VEC_LANES, last_vector));
                g[v][x] = y == 0 ? tap : plus(tap, at, g[v][x]);
            }
        }
        UNROLL
        for (int v = 0; v < POINT_VECTORS; v++) {
            vec out[PATCH];
            evaluate(g[v], across, out);
            UNROLL
            for (int i = 0; i < stored; i++)
                vec_store(points + i * POINT_COLUMNS + v * VEC_LANES, out[i]);
        }
    }
}

/* For a phase of 3 x 3 windows in a full panel, where every stride is a constant. */
ALWAYS_INLINE void evaluate_common(winograd_windows w, int64_t down, int across, float at,
                                   float *points) {
    w.columns = POINT_COLUMNS;
    w.channel_stride = 9 * TILE_COLUMNS;
    w.across_stride = across == 3 ? TILE_COLUMNS : 2 * TILE_COLUMNS;
    w.down_stride = 3 * w.across_stride;
    if (down == 1)
        evaluate_windows(w, 1, across, at, points);
    else
        evaluate_windows(w, across == 3 ? 3 : 2, across, at, points);
}

static void transform_weights(const winograd_windows *from, int64_t row, float *points) {
    static const float finite_points[PATCH] = {0, NEAR, -NEAR, FAR, -FAR};
    const float at = finite_points[row];
    winograd_windows w = *from;
    /* Zero picks the first row of taps, and infinity the last. */
    const int64_t down = at == 0 ? 1 : w.taps_down;
    if (row == PATCH - 1)
        w.data += (w.taps_down - 1) * w.down_stride;
    const bool common = w.columns == POINT_COLUMNS && w.channel_stride == 9 * TILE_COLUMNS &&
                        w.down_stride == 3 * w.across_stride;
    switch (common ? -w.taps_across : w.taps_across) {
    case -1: evaluate_common(w, down, 1, at, points); break;
    case -2: evaluate_common(w, down, 2, at, points); break;
    case -3: evaluate_common(w, down, 3, at, points); break;
    case 1: evaluate_windows(w, down, 1, at, points); break;
    case 2: evaluate_windows(w, down, 2, at, points); break;
    case 3: evaluate_windows(w, down, 3, at, points); break;
    case 4: evaluate_windows(w, down, 4, at, points); break;
    default: evaluate_windows(w, down, TAPS_MAX, at, points);
    }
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

/* One row of a tile's pixels, for all the columns of a strip. */
typedef vec pixel_line[POINT_VECTORS][WINOGRAD_TILE_MAX];

static NEVER_INLINE void store_ragged(const winograd_result *r, const winograd_tile *t,
                                      pixel_line pixels, int64_t row) {
    ROLLED
    for (int64_t x = t->first_x; x < t->end_x; x++, row++) {
        ROLLED
        for (int64_t column = 0; column < r->columns; column += VEC_LANES) {
            const int64_t count = r->columns - column;
            const vec sum = pixels[column / VEC_LANES][x];
            vec_store_up_to(r->y + row * r->stride + column,
                            finish_vector(&r->finish, sum, row, column, count), count);
        }
    }
}

/* The first pixel that is stored is that row of the result. The next tile's are fetched. */
ALWAYS_INLINE void store_line(const winograd_result *r, const winograd_tile *t, pixel_line pixels,
                              int size, int64_t row) {
    const finish *f = &r->finish;
    UNROLL
    for (int v = 0; v < POINT_VECTORS; v++) {
        if (f->bias) {
            UNROLL
            for (int x = 0; x < size; x++)
                pixels[v][x] += vec_load(f->bias + v * VEC_LANES);
        }
        if (f->scale) {
            UNROLL
            for (int x = 0; x < size; x++)
                pixels[v][x] = vec_fma(pixels[v][x], vec_load(f->scale + v * VEC_LANES),
                                       vec_load(f->shift + v * VEC_LANES));
        }
    }
    const vec low = vec_broadcast(f->has_low ? f->low : -INFINITY);
    float *y = r->y + row * r->stride;
    int64_t at = row * f->residual_stride;
    UNROLL
    for (int x = 0; x < size; x++) {
        if ((x == 0 && t->first_x > 0) || x >= t->end_x)
            continue;
        if (f->residual) {
            __builtin_prefetch(f->residual + at + size * f->residual_stride);
            UNROLL
            for (int v = 0; v < POINT_VECTORS; v++)
                pixels[v][x] += vec_load(f->residual + at + v * VEC_LANES);
        }
        __builtin_prefetch(y + size * r->stride);
        UNROLL
        for (int v = 0; v < POINT_VECTORS; v++) {
            vec pixel = vec_max_fast(low, pixels[v][x]);
            if (f->has_high)
                pixel = vec_min_fast(vec_broadcast(f->high), pixel);
            vec_store(y + v * VEC_LANES, pixel);
        }
        y += r->stride;
        at += f->residual_stride;
    }
}

/* All the vectors of a line are in flight together, since each is a long chain of operations. */
ALWAYS_INLINE bool interpolate_tile(const winograd_result *r, const winograd_tile *t, int size) {
    vec half[WINOGRAD_TILE_MAX][POINT_VECTORS][PATCH];
    ROLLED
    for (int x = 0; x < PATCH; x++) {
        UNROLL
        for (int v = 0; v < POINT_VECTORS; v++) {
            vec m[PATCH];
            vec out[WINOGRAD_TILE_MAX];
            UNROLL
            for (int y = 0; y < PATCH; y++)
                m[y] = vec_load(r->sums + (int64_t)t->rows[y * PATCH + x] * POINT_COLUMNS +
                                v * VEC_LANES);
            interpolate(m, size, out);
            UNROLL
            for (int y = 0; y < size; y++)
                half[y][v][x] = out[y];
        }
    }
    vec zero_unless_infinite = vec_zero();
    int64_t row = t->pixel;
    ROLLED
    for (int64_t y = t->first_y; y < t->end_y; y++, row += r->line) {
        pixel_line pixels;
        UNROLL
        for (int v = 0; v < POINT_VECTORS; v++) {
            interpolate(half[y][v], size, pixels[v]);
            vec total = pixels[v][0];
            UNROLL
            for (int x = 1; x < size; x++)
                total += pixels[v][x];
            zero_unless_infinite = plus(zero_unless_infinite, 0, total);
        }
        if (r->columns == POINT_COLUMNS) {
            store_line(r, t, pixels, size, row);
            continue;
        }
        pixel_line in_memory;
        UNROLL
        for (int i = 0; i < POINT_VECTORS * size; i++)
            in_memory[i / size][i % size] = pixels[i / size][i % size];
        store_ragged(r, t, in_memory, row);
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
    .strip_rows = TILE_ROWS,
    .columns = POINT_COLUMNS,
    .input = transform_input,
    .weights = transform_weights,
    .multiply = KERNEL(winograd_multiply),
    .output = transform_output,
    .spread = KERNEL(winograd_spread),
    .gather = KERNEL(winograd_gather),
};
