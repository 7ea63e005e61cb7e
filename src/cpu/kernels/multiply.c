/* The matmul tile: elements of the left operand, broadcast from where they lie, times a panel. */
#include "cpu/kernels/tiles.h"

enum { STEPS_UNROLLED = 4 };

/* In so many steps a tile fetches as many lines as one of its steps reads, unless it is so low that
 * it has no loads to spare. */
enum { FETCHES = (TILE_COLUMNS + LINE_FLOATS - 1) / LINE_FLOATS, PACING_ROWS_MIN = 3 };

/* Shallower rows lie so close together that the processor fetches them by itself. */
enum { FETCH_DEPTH = 160 };

/* How far ahead of the row being packed the fetching runs. */
enum { FETCH_ROWS = 16 };

/* The rows of a row-major operand often share a few sets of the cache, where a whole piece would
 * not last. So each is packed soon after it arrives, with loads and stores that the tile leaves
 * idle. */
ALWAYS_INLINE void pack_ahead(lookahead *ahead) {
    const int64_t rows = smaller_of(ahead->lines, ahead->runs);
    const char *run = ahead->run;
    float *to = ahead->panels;
    ROLLED
    for (int64_t i = 0; i < rows; i++, run += ahead->stride, to += TILE_COLUMNS) {
        const float *later = (const float *)(run + FETCH_ROWS * ahead->stride);
        UNROLL
        for (int j = 0; j < WIDE_COLUMNS; j += LINE_FLOATS)
            fetch_far(later + j);
        fetch_far(later + WIDE_COLUMNS - 1);
        UNROLL
        for (int j = 0; j < WIDE_COLUMNS; j += VEC_LANES)
            vec_store(to + j / TILE_COLUMNS * ahead->panel_stride + j % TILE_COLUMNS,
                      vec_load((const float *)run + j));
    }
    ahead->run = run;
    ahead->panels = to;
    ahead->runs -= rows;
}

/* Returns how many steps to take before the next pause. */
ALWAYS_INLINE int64_t look_ahead(lookahead *ahead) {
    if (!ahead || ahead->runs == 0)
        return INT32_MAX;
    if (ahead->panels) {
        pack_ahead(ahead);
        return ahead->steps;
    }
    int64_t done = ahead->done;
    ROLLED
    for (int64_t i = ahead->lines; i > 0; i--) {
        fetch_far(ahead->run + done);
        done += LINE_BYTES;
        if (done < ahead->run_bytes)
            continue;
        if (--ahead->runs == 0)
            break;
        ahead->run += ahead->stride;
        done = 0;
    }
    ahead->done = done;
    return ahead->steps;
}

/* Steps that a tile takes with no pause, and what it fetches in them. */
typedef struct stretch {
    int64_t steps;
    const char *far;
    int64_t pace; /* in bytes for each step */
} stretch;

/* Up to the end of the current run. With nothing to fetch, it stays at `idle`. */
ALWAYS_INLINE stretch next_stretch(lookahead *ahead, int64_t steps, const void *idle, bool paces) {
    if (!paces || !ahead || ahead->pace == 0 || ahead->runs == 0)
        return (stretch){smaller_of(steps, look_ahead(ahead)), idle, 0};
    stretch s = {steps, ahead->run + ahead->done, ahead->pace};
    const int64_t left = ahead->run_bytes - ahead->done;
    if (steps * s.pace < left) {
        ahead->done += steps * s.pace;
        return s;
    }
    s.steps = (uint32_t)(left + s.pace - 1) / (uint32_t)s.pace;
    ahead->run += ahead->stride;
    ahead->done = 0;
    ahead->runs--;
    return s;
}

ALWAYS_INLINE void step_in_depth(vec *sums, const float *const *a, int64_t at, const float *b,
                                 int rows, int vectors) {
    vec panel_row[TILE_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        panel_row[v] = vec_load(b + v * VEC_LANES);
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec element = vec_broadcast(a[r][at]);
        UNROLL
        for (int v = 0; v < vectors; v++)
            accumulate(&sums[r * vectors + v], element, panel_row[v]);
    }
}

ALWAYS_INLINE void sum_tile(const block_product *p, vec *sums, const float *const *a,
                            const float *b, int rows, int vectors, bool gathers) {
    /* Eight independent sums hide the latency of a multiply-add, so a small tile keeps several
     * sets of them and gives its steps to each in turn. To sum in order, it leaves them all to the
     * last loop. */
    const int count = rows * vectors;
    const int sets = count <= 2 ? 4 : count <= 4 ? 2 : 1;
    UNROLL
    for (int i = 0; i < sets * count; i++)
        sums[i] = vec_zero();

    const int64_t *offsets = p->depth_offsets;
    const int64_t b_stride = p->b_stride;
    const int64_t unrolled = sets > 1 && p->sums_in_order ? 0 : p->depth & -STEPS_UNROLLED;
    const int fetches = rows >= PACING_ROWS_MIN ? FETCHES : 0;
    int64_t k = 0;
    while (k < unrolled) {
        stretch s = next_stretch(p->ahead, unrolled - k, b, fetches > 0);
        const int64_t pause = k + s.steps;
        ROLLED
        do {
            UNROLL
            for (int i = 0; i < fetches; i++, s.far += s.pace * (STEPS_UNROLLED / FETCHES))
                fetch_far(s.far);
            UNROLL
            for (int i = 0; i < STEPS_UNROLLED; i++, b += b_stride)
                step_in_depth(sums + i % sets * count, a, gathers ? offsets[k + i] : k + i, b, rows,
                              vectors);
            k += STEPS_UNROLLED;
        } while (k < pause);
    }
    ROLLED
    for (; k < p->depth; k++, b += b_stride)
        step_in_depth(sums, a, gathers ? offsets[k] : k, b, rows, vectors);

    if (unrolled == 0)
        return;
    UNROLL
    for (int i = count; i < sets * count; i++)
        sums[i % count] += sums[i];
}

/* Stores a tile whose last vector is not full. */
static NEVER_INLINE void store_ragged(const block_product *p, const vec *sums, int rows,
                                      int vectors, int64_t row, int64_t column) {
    for (int v = 0; v < vectors; v++, column += VEC_LANES) {
        int64_t count = p->columns - column;
        for (int r = 0; r < rows; r++) {
            float *c = p->c + (row + r) * p->c_stride + column;
            vec sum = sums[r * vectors + v];
            if (p->accumulates)
                sum += vec_load_up_to(c, count);
            if (p->finish)
                sum = finish_vector(p->finish, sum, row + r, column, count);
            vec_store_up_to(c, sum, count);
        }
    }
}

/* Fetches the place of the tile below this one, in the result or in the residual. */
ALWAYS_INLINE void fetch_below(const float *tile_start, int64_t stride, int rows, int vectors,
                               bool writes) {
    const float *line = tile_start + rows * stride;
    UNROLL
    for (int r = 0; r < rows; r++, line += stride) {
        UNROLL
        for (int j = 0; j < vectors * VEC_LANES; j += LINE_FLOATS) {
            if (writes)
                fetch_to_write(line + j);
            else
                __builtin_prefetch(line + j);
        }
    }
}

ALWAYS_INLINE void multiply_tile(const block_product *p, const float *const *a, const float *b,
                                 int64_t row, int64_t column, int rows, int vectors, bool gathers) {
    vec sums[TILE_ROWS * TILE_VECTORS];
    const int64_t stride = p->c_stride;
    float *c = p->c + row * stride + column;
    if (p->fetches_result) {
        const finish *f = p->finish;
        fetch_below(c, stride, rows, vectors, true);
        if (f && f->residual)
            fetch_below(f->residual + row * f->residual_stride + column, f->residual_stride, rows,
                        vectors, false);
    }
    sum_tile(p, sums, a, b, rows, vectors, gathers);

    if (p->columns - column < vectors * VEC_LANES) {
        vec in_memory[TILE_ROWS * TILE_VECTORS];
        UNROLL
        for (int i = 0; i < rows * vectors; i++)
            in_memory[i] = sums[i];
        store_ragged(p, in_memory, rows, vectors, row, column);
        return;
    }
    if (p->accumulates) {
        UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] += vec_load(c + i / vectors * stride + i % vectors * VEC_LANES);
    }
    if (p->finish)
        finish_tile(p->finish, sums, rows, vectors, row, column);
    UNROLL
    for (int i = 0; i < rows * vectors; i++)
        vec_store(c + i / vectors * stride + i % vectors * VEC_LANES, sums[i]);
}

/* One row of tiles. */
ALWAYS_INLINE void multiply_strip(const block_product *p, int64_t row, int rows, bool gathers) {
    const float *a[TILE_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        a[r] = p->a + (gathers ? p->row_offsets[row + r] : (row + r) * p->a_stride);

    /* The processor follows the next strip's rows only once it has seen them begin. */
    if (!gathers && p->depth >= FETCH_DEPTH) {
        UNROLL
        for (int r = 0; r < rows; r++) {
            __builtin_prefetch(a[r] + rows * p->a_stride);
            __builtin_prefetch(a[r] + rows * p->a_stride + LINE_FLOATS);
        }
    }

    const float *b = p->b;
    int64_t column = 0;
    for (; p->columns - column > TILE_COLUMNS - VEC_LANES; column += TILE_COLUMNS) {
        multiply_tile(p, a, b, row, column, rows, TILE_VECTORS, gathers);
        b += p->panel_stride;
    }
    int64_t left = p->columns - column;
    if (TILE_VECTORS > 3 && left > 2 * VEC_LANES)
        multiply_tile(p, a, b, row, column, rows, TILE_VECTORS - 1, gathers);
    else if (TILE_VECTORS > 2 && left > VEC_LANES)
        multiply_tile(p, a, b, row, column, rows, 2, gathers);
    else if (left > 0)
        multiply_tile(p, a, b, row, column, rows, 1, gathers);
}

/* A function for each height, since one that held them all would have its registers spilled. */
#define STRIPS(rows)                                                         \
    static void strided_strip_##rows(const block_product *p, int64_t row) {  \
        multiply_strip(p, row, rows, false);                                 \
    }                                                                        \
    static void gathered_strip_##rows(const block_product *p, int64_t row) { \
        multiply_strip(p, row, rows, true);                                  \
    }
STRIPS(1)
STRIPS(2)
STRIPS(3)
STRIPS(4)
STRIPS(5)
STRIPS(6)

static void (*const strips[TILE_ROWS][2])(const block_product *, int64_t) = {
    {strided_strip_1, gathered_strip_1}, {strided_strip_2, gathered_strip_2},
    {strided_strip_3, gathered_strip_3}, {strided_strip_4, gathered_strip_4},
    {strided_strip_5, gathered_strip_5}, {strided_strip_6, gathered_strip_6},
};

void KERNEL(dense_multiply)(const block_product *p) {
    const bool gathers = p->row_offsets != NULL;
    for (int64_t row = 0; row < p->rows;) {
        /* A low tile waits for its loads, so the last two share their rows evenly. */
        int64_t left = p->rows - row;
        int64_t rows = left <= TILE_ROWS ? left : smaller_of(TILE_ROWS, (left + 1) / 2);
        strips[rows - 1][gathers](p, row);
        row += rows;
    }
}

void KERNEL(dense_finish)(const finish *f, float *block, int64_t stride, int64_t rows,
                          int64_t columns) {
    for (int64_t row = 0; row < rows; row++, block += stride) {
        for (int64_t column = 0; column < columns; column += VEC_LANES) {
            int64_t count = columns - column;
            vec sum = vec_load_up_to(block + column, count);
            vec_store_up_to(block + column, finish_vector(f, sum, row, column, count), count);
        }
    }
}

void KERNEL(dense_add)(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec sum = vec_load_up_to(to + i, count - i) + vec_load_up_to(from + i, count - i);
        vec_store_up_to(to + i, sum, count - i);
    }
}
