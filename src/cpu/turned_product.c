/* Computes the product's transpose, so that the tile broadcasts the weights from where they lie.
 * The left operand is packed and the result turned back, which are both far smaller. */
#include "cpu/turned_product.h"

#include "cpu/planners.h"
#include "cpu/processor.h"

enum {
    /* Fewer rows leave too many lanes idle, and more repay packing the weights. */
    ROWS_MIN = 13,
    ROWS_MAX = 64,
    /* The most columns in a block: a whole count of tiles, and of cache lines. */
    BLOCK_COLUMNS = 48
};

typedef struct turned {
    product of;
    sharing units; /* of `unit` columns */
    int64_t unit;
    int64_t sums_stride, sums_at, rest_at; /* floats; local memory opens with the panels */
} turned;

bool product_is_turned(const dense_kernels *k, const product *p) {
    if (p->packed || p->transposed || p->batch_rank > 0 || p->b_layout.channel_stride != 1)
        return false;
    const int64_t turned_floats = p->rows * (p->depth + p->columns);
    return p->rows >= ROWS_MIN && p->rows <= ROWS_MAX && p->columns % LINE_FLOATS == 0 &&
           p->depth * p->columns > larger_of(k->near_floats, 2 * turned_floats) &&
           p->rows * p->depth <= this_processor()->second_cache_floats / 4 * 3;
}

static item_range columns_of(const turned *t, int64_t task) {
    const item_range units = share_of(t->units, task);
    return (item_range){units.first * t->unit, units.end * t->unit};
}

static lookahead block_memory(const product *p, const worker *w, int64_t column) {
    const int64_t stride = p->b_layout.column_stride;
    return lookahead_of(place_to_read(w, &p->b) + column * stride,
                        smaller_of(BLOCK_COLUMNS, p->columns - column), p->depth, stride);
}

static lookahead turned_opening(const void *params, int64_t task, const worker *w) {
    const turned *t = params;
    return block_memory(&t->of, w, columns_of(t, task).first);
}

static void multiply_block(const turned *t, const worker *w, int64_t column, int64_t columns,
                           lookahead ahead) {
    const dense_kernels *k = w->kernels->dense;
    const product *p = &t->of;
    const int64_t width = panel_width(k, p->rows);
    float *local = w->local;
    pace_tiles(k, &ahead, tile_count(k, columns, p->rows), p->depth);
    k->multiply(&(block_product){.rows = columns,
                                 .columns = round_up(p->rows, k->lanes),
                                 .depth = p->depth,
                                 .a = place_to_read(w, &p->b) + column * p->b_layout.column_stride,
                                 .a_stride = p->b_layout.column_stride,
                                 .b = local,
                                 .b_stride = width,
                                 .panel_stride = p->depth * width,
                                 .c = local + t->sums_at,
                                 .c_stride = t->sums_stride,
                                 .ahead = &ahead});
    k->turn(&(strided_matrix){local + t->sums_at, columns, p->rows, t->sums_stride, 1},
            place_to_write(w, &p->c) + column, p->c_stride);
}

static void turned_task(const void *params, int64_t task, const worker *w) {
    const turned *t = params;
    const dense_kernels *k = w->kernels->dense;
    const product *p = &t->of;
    if (!w->follows) {
        const int64_t width = panel_width(k, p->rows);
        k->pack(&(strided_matrix){place_to_read(w, &p->a), p->depth, p->rows, 1, p->a_stride},
                w->local, width, p->depth * width);
    }
    const item_range all = columns_of(t, task);
    for (int64_t column = all.first, end = 0; column < all.end; column = end) {
        end = smaller_of(column + BLOCK_COLUMNS, all.end);
        const bool is_last = end == all.end && w->ends_share;
        multiply_block(t, w, column, end - column,
                       is_last ? next_opening(w) : block_memory(p, w, end));
    }

    float *block = place_to_write(w, &p->c) + all.first;
    const int64_t count = all.end - all.first;
    if (p->finishing.in_registers) {
        const finish terms = finishing_terms(&p->finishing, w, 0, all.first);
        k->finish(&terms, block, p->c_stride, p->rows, count);
    }
    finishing_rest(&p->finishing, w, (float *)w->local + t->rest_at, block, p->c_stride, 0, p->rows,
                   all.first, count);
}

void plan_turned_product(planning *p, const product *what) {
    const dense_kernels *k = p->kernels->dense;
    turned t = {.of = *what, .unit = BLOCK_COLUMNS};
    if (what->columns % t.unit != 0 || !is_balanced(what->columns / t.unit, p->threads))
        t.unit = LINE_FLOATS;
    t.sums_stride = round_up(what->rows, k->lanes);
    t.sums_at = round_up(packed_floats(k, what->depth, what->rows), LINE_FLOATS);
    t.rest_at = t.sums_at + BLOCK_COLUMNS * t.sums_stride;
    t.units = plan_sharing(p, what->columns / t.unit,
                           (double)(t.unit * t.sums_stride * what->depth) / (double)(2 * k->lanes));
    plan_phase(p, turned_task, &t, sizeof t, t.units.tasks,
               (size_t)t.rest_at * sizeof(float) + finishing_local_bytes(&what->finishing));
    plan_opening(p, turned_opening);
}
