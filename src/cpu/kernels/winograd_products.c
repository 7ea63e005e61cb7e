/* The products of Winograd's method. They are small and many, so unlike the matmul tile this one
 * has operands whose strides are constants, and nothing to decide as it starts or ends. */
#include "cpu/kernels/winograd_points.h"

ALWAYS_INLINE void fetch_lines(lookahead *ahead) {
    for (int64_t left = ahead->lines * LINE_BYTES; left > 0 && ahead->runs > 0;) {
        const int64_t end = smaller_of(ahead->done + left, ahead->run_bytes);
        int64_t at = ahead->done;
        ROLLED
        for (; at < end; at += LINE_BYTES)
            fetch_far(ahead->run + at);
        left -= at - ahead->done;
        ahead->done = at;
        if (at < ahead->run_bytes)
            return;
        ahead->done = 0;
        if (--ahead->runs > 0)
            ahead->run += ahead->stride;
    }
}

ALWAYS_INLINE void add_channel(vec *sums, const float *inputs, const float *weights, int rows,
                               int vectors) {
    vec row[TILE_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        row[v] = in_register(vec_load(weights + v * VEC_LANES));
    UNROLL
    for (int r = 0; r < rows; r++) {
        const vec element = vec_broadcast(inputs[r * PAIR]);
        UNROLL
        for (int v = 0; v < vectors; v++)
            accumulate(&sums[r * vectors + v], element, row[v]);
    }
}

ALWAYS_INLINE void multiply_strip(const winograd_products *p, const float *weights, int64_t first,
                                  int rows, int vectors) {
    /* A low strip keeps several sets of sums, to hide the latency of a multiply-add. */
    const int count = rows * vectors;
    const int sets = count <= 2 ? 4 : count <= 6 ? 2 : 1;
    vec sums[TILE_ROWS * TILE_VECTORS];
    float *to = p->sums + first * vectors * VEC_LANES;
    UNROLL
    for (int i = 0; i < sets * count; i++)
        sums[i] = vec_zero();
    if (p->accumulates) {
        UNROLL
        for (int i = 0; i < count; i++)
            sums[i] = vec_load(to + i * VEC_LANES);
    }

    const float *panel = p->inputs + first * PAIR;
    ROLLED
    for (int64_t left = p->channels; left > 0; left -= PAIR, panel += p->panel_stride) {
        fetch_lines(p->ahead);
        UNROLL
        for (int i = 0; i < rows * PAIR; i += LINE_FLOATS)
            __builtin_prefetch(panel + rows * PAIR + i);
        const float *end = panel + smaller_of(left, PAIR);
        ROLLED
        for (const float *inputs = panel; inputs < end; inputs += WINOGRAD_DEPTH_UNIT) {
            UNROLL
            for (int i = 0; i < WINOGRAD_DEPTH_UNIT; i++, weights += vectors * VEC_LANES)
                add_channel(sums + i % sets * count, inputs + i, weights, rows, vectors);
        }
    }
    UNROLL
    for (int i = count; i < sets * count; i++)
        sums[i % count] += sums[i];
    UNROLL
    for (int i = 0; i < count; i++)
        vec_store(to + i * VEC_LANES, sums[i]);
}

ALWAYS_INLINE void multiply_point(const winograd_products *p, const float *weights, int64_t point,
                                  int vectors) {
    int64_t row = p->starts[point];
    for (int64_t left = p->counts[point]; left > 0;) {
        /* A low strip waits for its loads, so the last two share their rows evenly. */
        const int64_t rows = left <= TILE_ROWS ? left : smaller_of(TILE_ROWS, (left + 1) / 2);
        switch (rows) {
        case 1: multiply_strip(p, weights, row, 1, vectors); break;
        case 2: multiply_strip(p, weights, row, 2, vectors); break;
        case 3: multiply_strip(p, weights, row, 3, vectors); break;
        case 4: multiply_strip(p, weights, row, 4, vectors); break;
        case 5: multiply_strip(p, weights, row, 5, vectors); break;
        default: multiply_strip(p, weights, row, TILE_ROWS, vectors);
        }
        row += rows;
        left -= rows;
    }
}

void KERNEL(winograd_multiply)(const winograd_products *p) {
    const winograd_weights *w = &p->weights;
    for (int64_t y = 0; y < p->points_down; y++) {
        for (int64_t x = 0; x < p->points_across; x++) {
            const float *weights = w->data + y * w->down_stride + x * w->across_stride;
            if (w->width == TILE_COLUMNS)
                multiply_point(p, weights, y * PATCH + x, TILE_VECTORS);
            else
                multiply_point(p, weights, y * PATCH + x, PAIR_VECTORS);
        }
    }
}

/* With so few tiles, storing a point of the weights would cost more than its products. */
enum { FEW = 4 };

/* One row of points, for a vector of columns. */
typedef struct point_row {
    const float *window; /* its first row of taps */
    float at;
    const float *inputs[2]; /* of the first point, and of the others */
    float *sums[2];
} point_row;

/* Sum i is for point i / FEW. The first point has `first_tiles` rows and the others `tiles`, which
 * is even, so that they lie a row apart. Gives its row from the start of either kind, or -1. */
ALWAYS_INLINE int row_of_sum(int i, int first_tiles, int tiles) {
    if (i < FEW)
        return i < first_tiles ? i : -1;
    return i % FEW < tiles ? (i / FEW - 1) * (tiles + 1) + i % FEW : -1;
}

ALWAYS_INLINE void fetch_two_lines(lookahead *ahead) {
    if (ahead->runs == 0)
        return;
    fetch_far(ahead->run + ahead->done);
    fetch_far(ahead->run + ahead->done + LINE_BYTES);
    ahead->done += 2 * LINE_BYTES;
    if (ahead->done < ahead->run_bytes)
        return;
    ahead->done = 0;
    if (--ahead->runs > 0)
        ahead->run += ahead->stride;
}

ALWAYS_INLINE void multiply_row(const winograd_products *p, int64_t channels, const point_row *row,
                                int down, int first_tiles, int tiles) {
    const int64_t width = p->weights.width;
    vec sums[PATCH * FEW] = {0};
    if (p->accumulates) {
        UNROLL
        for (int i = 0; i < PATCH * FEW; i++)
            if (row_of_sum(i, first_tiles, tiles) >= 0)
                sums[i] = vec_load(row->sums[i >= FEW] + row_of_sum(i, first_tiles, tiles) * width);
    }
    const float *inputs[2] = {row->inputs[0], row->inputs[1]};
    const float *window = row->window;
    const float at = row->at;
    lookahead ahead = *p->ahead;
    ROLLED
    for (int64_t c = 0; c < channels; c++, window += 9 * TILE_COLUMNS, inputs[0]++, inputs[1]++) {
        fetch_two_lines(&ahead);
        vec g[3];
        vec weights[PATCH];
        UNROLL
        for (int x = 0; x < 3; x++) {
            g[x] = vec_load(window + (3 * (down - 1) + x) * TILE_COLUMNS);
            UNROLL
            for (int y = down - 2; y >= 0; y--)
                g[x] = plus(vec_load(window + (3 * y + x) * TILE_COLUMNS), at, g[x]);
        }
        evaluate(g, 3, weights);
        UNROLL
        for (int i = 0; i < PATCH * FEW; i++) {
            const int r = row_of_sum(i, first_tiles, tiles);
            if (r >= 0)
                sums[i] =
                    vec_fma(weights[i / FEW], vec_broadcast(inputs[i >= FEW][r * PAIR]), sums[i]);
        }
    }
    p->ahead->run = ahead.run;
    p->ahead->runs = ahead.runs;
    p->ahead->done = ahead.done;
    UNROLL
    for (int i = 0; i < PATCH * FEW; i++)
        if (row_of_sum(i, first_tiles, tiles) >= 0)
            vec_store(row->sums[i >= FEW] + row_of_sum(i, first_tiles, tiles) * width, sums[i]);
}

#define ROW(down, first_tiles, tiles)                                         \
    static NEVER_INLINE void row_##down##_##first_tiles##_##tiles(            \
        const winograd_products *p, int64_t channels, const point_row *row) { \
        multiply_row(p, channels, row, down, first_tiles, tiles);             \
    }
ROW(1, 1, 2)
ROW(1, 2, 2)
ROW(1, 2, 4)
ROW(1, 4, 4)
ROW(3, 2, 4)
ROW(3, 4, 4)

void KERNEL(winograd_multiply_windows)(const winograd_products *p,
                                       const winograd_windows *windows) {
    for (int64_t y = 0; y < PATCH; y++) {
        const int32_t *starts = p->starts + y * PATCH;
        const int32_t *counts = p->counts + y * PATCH;
        const bool is_ragged = counts[0] < counts[1];
        for (int64_t j = 0; j < p->weights.width; j += VEC_LANES) {
            const int64_t last_vector = (windows->columns - 1) / VEC_LANES * VEC_LANES;
            point_row row = {.window = windows->data + smaller_of(j, last_vector)};
            for (int i = 0; i < 2; i++) {
                row.inputs[i] = p->inputs + starts[i] * PAIR;
                row.sums[i] = p->sums + starts[i] * p->weights.width + j;
            }
            if (y == PATCH - 1)
                row.window += 2 * windows->down_stride;
            else
                row.at = finite_point(y);
            if (row.at != 0)
                (is_ragged ? row_3_2_4 : row_3_4_4)(p, windows->channels, &row);
            else if (counts[1] == FEW)
                (is_ragged ? row_1_2_4 : row_1_4_4)(p, windows->channels, &row);
            else
                (is_ragged ? row_1_1_2 : row_1_2_2)(p, windows->channels, &row);
        }
    }
}
