/* A product of a few rows takes as long as reading its right operand, so each task is given one
 * unbroken stretch of that: some columns if it is packed or column-major, or else some of the
 * depth.
 *
 * The count of slices of the depth follows from the shape alone, so the sums do not change with the
 * threads. */
#include "cpu/streamed_product.h"

#include "cpu/planners.h"

enum {
    /* A smaller matrix may well be in the second-level cache, and is not worth a second phase. */
    MATRIX_FLOATS_MIN = 96 * 1024,
    /* Shorter runs of a matrix's adjacent axis leave the kernels mostly at their edges. */
    RUN_FLOATS_MIN = 64,
    /* With more rows or wider panels, the tile that holds its sums in registers is faster. */
    PANEL_ROWS_MAX = 4,
    PANEL_COLUMNS_MAX = 32,
    /* The least depth of a slice, for each two rows. Its sums are then little beside its weights.
     */
    SLICE_DEPTH_MIN = 96,
    SLICES_MAX = 32,
    /* The most sums that a task adds to over and over, and the fewest columns that it takes. */
    SUMS_FLOATS_MAX = 32 * 1024,
    PART_COLUMNS_MIN = 256
};

/* About what memory gives a core. */
#define CYCLES_PER_FLOAT 0.6

typedef struct streamed {
    product of;
    sharing tiles; /* of the result's columns, for the phase that finishes them */

    /* Of a row-major right operand. */
    int64_t slices, parts, sums_stride;
    view sums; /* [slice, row, column] */
} streamed;

static bool lies_by_columns(const product *p) {
    return !p->packed && p->b_layout.channel_stride == 1;
}

bool product_is_streamed(const dense_kernels *k, const product *p) {
    if (p->rows > STREAMED_ROWS_MAX || p->batch_rank > 0 || p->transposed || p->repeats)
        return false;
    if (p->depth * p->columns < MATRIX_FLOATS_MIN)
        return false;
    if (lies_by_columns(p))
        return p->depth >= RUN_FLOATS_MIN && p->columns >= k->tile_columns;
    if (p->packed)
        return p->rows <= PANEL_ROWS_MAX && k->tile_columns <= PANEL_COLUMNS_MAX &&
               p->columns >= RUN_FLOATS_MIN;
    return p->b_layout.column_stride == 1 && p->columns >= RUN_FLOATS_MIN;
}

static item_range columns_of(const streamed *s, const worker *w, sharing tiles, int64_t task) {
    const int64_t width = w->kernels->dense->tile_columns;
    const item_range range = share_of(tiles, task);
    return (item_range){range.first * width, smaller_of(range.end * width, s->of.columns)};
}

static block_product whole_depth(const product *p, const worker *w, item_range columns) {
    return (block_product){.rows = p->rows,
                           .columns = columns.end - columns.first,
                           .depth = p->depth,
                           .a = place_to_read(w, &p->a),
                           .a_stride = p->a_stride,
                           .b = place_to_read(w, &p->b),
                           .c = place_to_write(w, &p->c) + columns.first,
                           .c_stride = p->c_stride};
}

static void finish_columns(const product *p, const worker *w, item_range columns) {
    float *block = place_to_write(w, &p->c) + columns.first;
    const int64_t count = columns.end - columns.first;
    if (p->finishing.in_registers) {
        const finish terms = finishing_terms(&p->finishing, w, 0, columns.first);
        w->kernels->dense->finish(&terms, block, p->c_stride, p->rows, count);
    }
    finishing_rest(&p->finishing, w, w->local, block, p->c_stride, 0, p->rows, columns.first,
                   count);
}

static void columns_task(const void *params, int64_t task, const worker *w) {
    const streamed *s = params;
    const dense_kernels *k = w->kernels->dense;
    const item_range columns = columns_of(s, w, s->tiles, task);
    block_product call = whole_depth(&s->of, w, columns);
    if (s->of.packed) {
        call.b += columns.first * call.depth;
        call.b_stride = k->tile_columns;
        call.panel_stride = call.depth * k->tile_columns;
        k->stream_panels(&call);
    } else {
        call.b_stride = s->of.b_layout.column_stride;
        call.b += columns.first * call.b_stride;
        k->stream_columns(&call);
    }
    finish_columns(&s->of, w, columns);
}

static void slice_task(const void *params, int64_t task, const worker *w) {
    const streamed *s = params;
    const product *p = &s->of;
    const int64_t slice = task / s->parts;
    const sharing parts = {.items = s->tiles.items, .tasks = s->parts};
    const item_range columns = columns_of(s, w, parts, task % s->parts);
    const int64_t first = share_start(p->depth, s->slices, slice);
    block_product call = whole_depth(p, w, columns);
    call.depth = share_start(p->depth, s->slices, slice + 1) - first;
    call.a += first;
    call.b_stride = p->b_layout.channel_stride;
    call.b += first * call.b_stride + columns.first;
    call.c = view_element(w, &s->sums, slice * p->rows * s->sums_stride + columns.first);
    call.c_stride = s->sums_stride;
    w->kernels->dense->stream_rows(&call);
}

static void sum_task(const void *params, int64_t task, const worker *w) {
    const streamed *s = params;
    const product *p = &s->of;
    const item_range columns = columns_of(s, w, s->tiles, task);
    for (int64_t row = 0; row < p->rows; row++)
        w->kernels->fold(
            &(fold_job){.op = OP_SUM,
                        .out = place_to_write(w, &p->c) + row * p->c_stride + columns.first,
                        .in = view_element(w, &s->sums, row * s->sums_stride + columns.first),
                        .count = 1,
                        .length = s->slices,
                        .stride = p->rows * s->sums_stride,
                        .width = columns.end - columns.first,
                        .scale = 1});
    finish_columns(p, w, columns);
}

static void plan_slices(planning *p, streamed *s, int64_t tiles) {
    const product *of = &s->of;
    const int64_t least_depth = SLICE_DEPTH_MIN * smaller_of(piece_count(of->rows, 2), 2);
    s->slices = smaller_of(larger_of(of->depth / least_depth, 1), SLICES_MAX);
    s->slices -= s->slices > 2 ? s->slices % 2 : 0;
    s->parts = piece_count(of->rows * of->columns, SUMS_FLOATS_MAX);
    while (!is_balanced(s->slices * s->parts, p->threads) &&
           of->columns / (s->parts + 1) >= PART_COLUMNS_MIN)
        s->parts++;
    s->sums_stride = spread_stride(of->columns);
    s->sums = plan_scratch(p, RUSH_F32, 2, (int64_t[]){s->slices, of->rows * s->sums_stride}, NULL);
    const double cycles = (double)(of->rows * (s->slices + 8) * p->kernels->dense->tile_columns);
    s->tiles = plan_sharing(p, tiles, cycles);
    plan_phase(p, slice_task, s, sizeof *s, s->slices * s->parts, 0);
}

void plan_streamed_product(planning *p, const product *what) {
    const int64_t width = p->kernels->dense->tile_columns;
    const int64_t tiles = piece_count(what->columns, width);
    const bool by_columns = what->packed || lies_by_columns(what);
    streamed s = {.of = *what};
    if (by_columns)
        s.tiles = plan_sharing(p, tiles, CYCLES_PER_FLOAT * (double)(what->depth * width));
    else
        plan_slices(p, &s, tiles);
    plan_phase(p, by_columns ? columns_task : sum_task, &s, sizeof s, s.tiles.tasks,
               finishing_local_bytes(&what->finishing));
}
