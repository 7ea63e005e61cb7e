/* Matmul of a few rows, which waits for memory. A core reads fastest along a few long runs of
 * addresses at once, so each kernel walks distant parts of the right operand side by side, and
 * fetches ahead along each. */
#include "cpu/kernels/tiles.h"

#include <string.h>

enum {
    /* The rows of the right operand that are added to the sums between a load and a store. Each
     * is a stream: Zen 3 is fastest with eight, and Zen 5 with four. */
    STEP_DEPTH = VEC_LANES < 16 ? 8 : 4,
    PANEL_STREAMS = 4,
    COLUMN_STREAMS = 4,
    /* What a stream has on its way from memory. */
    AHEAD_FLOATS = 768,
    /* One row can keep to one stream, which Zen 5 reads a tenth faster, if the vector that it
     * returns to fits the first-level cache. */
    LONE_RUN_MAX = VEC_LANES < 16 ? 0 : 6144,
    LONE_REACH = 2, /* times as far ahead */
    /* The rows whose dot products stay in registers, and the depth after which others have a turn.
     */
    DOT_ROWS = VEC_REGISTERS * 3 / 16,
    TURN_DEPTH = 128
};

/* How far to fetch ahead, along a stream of runs that start `stride` apart. Gaps are stepped over,
 * unless the runs are so long that little is lost at their ends. */
static int64_t distance_ahead(int64_t run, int64_t stride) {
    if (run == stride || run >= 8 * AHEAD_FLOATS)
        return AHEAD_FLOATS;
    return piece_count(AHEAD_FLOATS, run) * stride;
}

/* c += a x b, over a depth of at most STEP_DEPTH and one tile's columns. */
typedef struct stream_step {
    const float *a, *b;
    float *c;
    int64_t a_step, b_step; /* from one place in the depth to the next */
    int64_t ahead;
} stream_step;

ALWAYS_INLINE void add_tile(const float *factors, stream_step s, int64_t c_stride, int rows) {
    vec sums[TILE_ROWS * TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows * TILE_VECTORS; i++)
        sums[i] = vec_load(s.c + i / TILE_VECTORS * c_stride + i % TILE_VECTORS * VEC_LANES);
    UNROLL
    for (int k = 0; k < STEP_DEPTH; k++, s.b += s.b_step) {
        UNROLL
        for (int line = 0; line < TILE_COLUMNS; line += LINE_FLOATS)
            __builtin_prefetch(s.b + s.ahead + line);
        vec weights[TILE_VECTORS];
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            weights[v] = vec_load(s.b + v * VEC_LANES);
        UNROLL
        for (int r = 0; r < rows; r++) {
            const vec factor = vec_broadcast(factors[k * rows + r]);
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++)
                accumulate(&sums[r * TILE_VECTORS + v], factor, weights[v]);
        }
    }
    UNROLL
    for (int i = 0; i < rows * TILE_VECTORS; i++)
        vec_store(s.c + i / TILE_VECTORS * c_stride + i % TILE_VECTORS * VEC_LANES, sums[i]);
}

/* Tiles whose parts of `b` and of `c` lie so far apart. */
typedef struct tile_run {
    int64_t count, b_gap, c_gap;
} tile_run;

ALWAYS_INLINE void add_tiles_of(const block_product *p, stream_step s, tile_run run, int rows) {
    /* Side by side, since rows of the left operand often share a set of the cache. */
    float factors[STEP_DEPTH * TILE_ROWS];
    for (int k = 0; k < STEP_DEPTH; k++)
        for (int r = 0; r < rows; r++)
            factors[k * rows + r] = s.a[r * p->a_stride + k * s.a_step];
    const int64_t c_stride = p->c_stride;
    for (int64_t i = 0; i < run.count; i++, s.b += run.b_gap, s.c += run.c_gap)
        add_tile(factors, s, c_stride, rows);
}

static void add_tiles(const block_product *p, stream_step s, tile_run run) {
    for (int64_t left = p->rows; left > 0;) {
        const int64_t rows = piece_count(left, piece_count(left, TILE_ROWS));
        switch (rows) {
        case 1: add_tiles_of(p, s, run, 1); break;
        case 2: add_tiles_of(p, s, run, 2); break;
        case 3: add_tiles_of(p, s, run, 3); break;
        case 4: add_tiles_of(p, s, run, 4); break;
        case 5: add_tiles_of(p, s, run, 5); break;
        default: add_tiles_of(p, s, run, TILE_ROWS); break;
        }
        left -= rows;
        s.a += rows * p->a_stride;
        s.c += rows * p->c_stride;
    }
}

/* The same for what is left of the depth or of the columns. */
static void add_edge(const block_product *p, stream_step s, int64_t depth, int64_t columns) {
    for (int64_t r = 0; r < p->rows && depth > 0; r++) {
        for (int64_t j = 0; j < columns; j += VEC_LANES) {
            const int64_t count = smaller_of(VEC_LANES, columns - j);
            float *c = s.c + r * p->c_stride + j;
            vec sum = vec_load_up_to(c, count);
            for (int64_t k = 0; k < depth; k++)
                sum = vec_fma(vec_broadcast(s.a[r * p->a_stride + k * s.a_step]),
                              vec_load_up_to(s.b + k * s.b_step + j, count), sum);
            vec_store_up_to(c, sum, count);
        }
    }
}

static void clear_result(const block_product *p) {
    for (int64_t r = 0; r < p->rows; r++)
        memset(p->c + r * p->c_stride, 0, (size_t)p->columns * sizeof(float));
}

static void stream_rows_alone(const block_product *p) {
    const int64_t whole = p->columns / TILE_COLUMNS * TILE_COLUMNS;
    const int64_t ahead = LONE_REACH * distance_ahead(p->columns, p->b_stride);
    float *const c = p->c;
    clear_result(p);
    for (int64_t k = 0; k < p->depth; k++) {
        const vec factor = vec_broadcast(p->a[k]);
        const float *b = p->b + k * p->b_stride;
        for (int64_t first = 0; first < whole; first += TILE_COLUMNS) {
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                const int64_t j = first + v * VEC_LANES;
                __builtin_prefetch(b + j + ahead);
                vec_store(c + j, vec_fma(factor, vec_load(b + j), vec_load(c + j)));
            }
        }
        if (whole < p->columns)
            add_edge(p, (stream_step){.a = p->a + k, .b = b + whole, .c = c + whole}, 1,
                     p->columns - whole);
    }
}

void KERNEL(dense_stream_rows)(const block_product *p) {
    /* Not by the columns, which follow the threads, since the two ways add in other orders. */
    if (p->rows == 1 && p->b_stride > 0 && p->b_stride <= LONE_RUN_MAX) {
        stream_rows_alone(p);
        return;
    }
    const int64_t steps = p->depth / STEP_DEPTH;
    const tile_run across = {p->columns / TILE_COLUMNS, TILE_COLUMNS, TILE_COLUMNS};
    const int64_t whole = across.count * TILE_COLUMNS;
    const int64_t ahead = distance_ahead(p->columns, p->b_stride);
    clear_result(p);
    for (int64_t k = 0; k < steps; k++) {
        stream_step s = {p->a + k, p->b + k * p->b_stride, p->c, steps, steps * p->b_stride, ahead};
        add_tiles(p, s, across);
        s.b += whole;
        s.c += whole;
        add_edge(p, s, STEP_DEPTH, p->columns - whole);
    }
    const int64_t done = steps * STEP_DEPTH;
    if (done < p->depth)
        add_edge(p, (stream_step){p->a + done, p->b + done * p->b_stride, p->c, 1, p->b_stride, 0},
                 p->depth - done, p->columns);
}

static stream_step panel_step(const block_product *p, int64_t panel, int64_t k) {
    return (stream_step){p->a + k,
                         p->b + panel * p->panel_stride + k * p->b_stride,
                         p->c + panel * TILE_COLUMNS,
                         1,
                         p->b_stride,
                         AHEAD_FLOATS};
}

void KERNEL(dense_stream_panels)(const block_product *p) {
    const int64_t panels = p->columns / TILE_COLUMNS;
    const int64_t gap = piece_count(panels, PANEL_STREAMS);
    const int64_t done = p->depth / STEP_DEPTH * STEP_DEPTH;
    clear_result(p);
    for (int64_t first = 0; first < gap; first++) {
        const tile_run apart = {piece_count(panels - first, gap), gap * p->panel_stride,
                                gap * TILE_COLUMNS};
        for (int64_t k = 0; k < done; k += STEP_DEPTH)
            add_tiles(p, panel_step(p, first, k), apart);
    }
    for (int64_t panel = 0; done < p->depth && panel < panels; panel++)
        add_edge(p, panel_step(p, panel, done), p->depth - done, TILE_COLUMNS);
    if (p->columns % TILE_COLUMNS != 0)
        add_edge(p, panel_step(p, panels, 0), p->depth, p->columns % TILE_COLUMNS);
}

typedef struct depth_range {
    int64_t first, end, ahead;
} depth_range;

/* Adds to the lanes of the dot products of some rows with a column from each stream. */
ALWAYS_INLINE void add_dots(vec *lanes, const float *a, int64_t a_stride, const float *const *b,
                            depth_range depth, int rows) {
    vec sums[DOT_ROWS * COLUMN_STREAMS];
    UNROLL
    for (int i = 0; i < rows * COLUMN_STREAMS; i++)
        sums[i] = lanes[i];
    for (int64_t k = depth.first; k < depth.end; k += VEC_LANES) {
        vec elements[DOT_ROWS];
        UNROLL
        for (int r = 0; r < rows; r++)
            elements[r] = vec_load(a + r * a_stride + k);
        UNROLL
        for (int j = 0; j < COLUMN_STREAMS; j++) {
            __builtin_prefetch(b[j] + k + depth.ahead);
            const vec column = vec_load(b[j] + k);
            UNROLL
            for (int r = 0; r < rows; r++)
                accumulate(&sums[r * COLUMN_STREAMS + j], elements[r], column);
        }
    }
    UNROLL
    for (int i = 0; i < rows * COLUMN_STREAMS; i++)
        lanes[i] = sums[i];
}

static void add_dots_of_all_rows(const block_product *p, vec *lanes, const float *const *b,
                                 depth_range depth) {
    for (int64_t row = 0; row < p->rows;) {
        const float *a = p->a + row * p->a_stride;
        const int64_t left = p->rows - row;
        const int64_t rows =
            left >= DOT_ROWS && left != DOT_ROWS + 1 ? DOT_ROWS : smaller_of(left, 2);
        if (rows == 1)
            add_dots(lanes + row * COLUMN_STREAMS, a, p->a_stride, b, depth, 1);
        else if (rows == 2)
            add_dots(lanes + row * COLUMN_STREAMS, a, p->a_stride, b, depth, 2);
        else
            add_dots(lanes + row * COLUMN_STREAMS, a, p->a_stride, b, depth, DOT_ROWS);
        row += rows;
    }
}

static void stream_columns_alone(const block_product *p) {
    const float *b = p->b;
    const float *const first = p->a;
    const float *const end = first + p->depth;
    for (int64_t j = 0; j < p->columns; j++) {
        vec sums[TILE_VECTORS] = {0};
        for (const float *a = first; a < end; a += TILE_COLUMNS, b += TILE_COLUMNS) {
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                __builtin_prefetch(b + LONE_REACH * AHEAD_FLOATS + v * VEC_LANES);
                accumulate(&sums[v], vec_load(a + v * VEC_LANES), vec_load(b + v * VEC_LANES));
            }
        }
        UNROLL
        for (int v = 1; v < TILE_VECTORS; v++)
            sums[0] += sums[v];
        p->c[j] = vec_sum(sums[0]);
    }
}

void KERNEL(dense_stream_columns)(const block_product *p) {
    if (p->rows == 1 && p->depth <= LONE_RUN_MAX && p->depth == p->b_stride &&
        p->depth % TILE_COLUMNS == 0) {
        stream_columns_alone(p);
        return;
    }
    const int64_t gap = piece_count(p->columns, COLUMN_STREAMS);
    const int64_t whole = p->depth / VEC_LANES * VEC_LANES;
    const int64_t rest = p->depth - whole;
    const int64_t turn = p->rows <= 2 || p->rows == DOT_ROWS ? p->depth : TURN_DEPTH;
    const int64_t ahead = distance_ahead(p->depth, p->b_stride);
    vec lanes[STREAMED_ROWS_MAX * COLUMN_STREAMS];
    for (int64_t first = 0; first < gap; first++) {
        const float *b[COLUMN_STREAMS];
        for (int j = 0; j < COLUMN_STREAMS; j++)
            b[j] = p->b + smaller_of(first + j * gap, p->columns - 1) * p->b_stride;
        for (int64_t i = 0; i < p->rows * COLUMN_STREAMS; i++)
            lanes[i] = vec_zero();
        for (int64_t k = 0; k < whole; k += turn)
            add_dots_of_all_rows(p, lanes, b, (depth_range){k, smaller_of(k + turn, whole), ahead});
        for (int64_t r = 0; r < p->rows; r++) {
            vec *four = lanes + r * COLUMN_STREAMS;
            for (int j = 0; rest > 0 && j < COLUMN_STREAMS; j++)
                four[j] = vec_fma(vec_load_partial(p->a + r * p->a_stride + whole, rest),
                                  vec_load_partial(b[j] + whole, rest), four[j]);
            float totals[VEC_LANES];
            vec_store(totals, vec_sum_four(four[0], four[1], four[2], four[3]));
            for (int j = 0; j < COLUMN_STREAMS && first + j * gap < p->columns; j++)
                p->c[r * p->c_stride + first + j * gap] = totals[j];
        }
    }
}
