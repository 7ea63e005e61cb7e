/* A product with a small result and a great depth, as a narrow layer's weight gradient is.
 *
 * It is cut along the depth, which was the rows of the kernels before it. Each thread then reads
 * only what it has just written, where a share of the result would need both operands whole. The
 * count of slices depends on the shape alone, so the sums do not change with the threads. */
#include "cpu/deep_product.h"

#include "cpu/planners.h"

enum { SLICE_DEPTH_MIN = 192, SLICES_MAX = 16, RESULT_FLOATS_MAX = 128 * 128 };

typedef struct sum_params {
    view sums;
    int64_t count, rows, columns;
    place result;
    finishing finishing;
    sharing shares; /* of the rows */
} sum_params;

static void sum_task(const void *params, int64_t task, const worker *w) {
    const sum_params *s = params;
    const item_range range = share_of(s->shares, task);
    const int64_t rows = range.end - range.first;
    float *block = place_to_write(w, &s->result) + range.first * s->columns;
    w->kernels->fold(&(fold_job){.op = OP_SUM,
                                 .out = block,
                                 .in = view_element(w, &s->sums, range.first * s->columns),
                                 .count = 1,
                                 .length = s->count,
                                 .stride = s->rows * s->columns,
                                 .width = rows * s->columns,
                                 .scale = 1});
    if (s->finishing.in_registers) {
        const finish terms = finishing_terms(&s->finishing, w, range.first, 0);
        w->kernels->dense->finish(&terms, block, s->columns, rows, s->columns);
    }
    finishing_rest(&s->finishing, w, w->local, block, s->columns, range.first, rows, 0, s->columns);
}

bool product_is_deep(const product *p) {
    return p->transposed && !p->packed && p->batch_rank == 0 && p->depth / SLICE_DEPTH_MIN >= 4 &&
           p->rows * p->columns <= RESULT_FLOATS_MAX;
}

void plan_deep_product(planning *p, const product *what) {
    int64_t slices = SLICES_MAX;
    while (what->depth / slices < SLICE_DEPTH_MIN)
        slices /= 2;
    const int64_t depth = what->depth / slices;
    const int64_t left_over = what->depth % slices;
    const int64_t floats = what->rows * what->columns;
    sum_params sum = {.count = slices + (left_over > 0),
                      .rows = what->rows,
                      .columns = what->columns,
                      .result = what->c,
                      .finishing = what->finishing};
    sum.sums = plan_scratch(p, RUSH_F32, 2, (int64_t[]){sum.count, floats}, NULL);

    const batch_axis along = {slices, depth * what->a_stride, depth * what->b_layout.channel_stride,
                              floats};
    product part = *what;
    part.depth = part.b_layout.channels = depth;
    part.c = place_of(&sum.sums);
    part.finishing = (finishing){0};
    part.batch[part.batch_rank++] = along;
    plan_product(p, &part);
    if (left_over > 0) {
        part.depth = part.b_layout.channels = left_over;
        part.batch_rank = 0;
        part.a.offset += slices * along.a_stride * (int64_t)sizeof(float);
        part.b.offset += slices * along.b_stride * (int64_t)sizeof(float);
        part.c.offset += slices * along.c_stride * (int64_t)sizeof(float);
        plan_product(p, &part);
    }
    sum.shares = plan_sharing(p, what->rows, 0.3 * (double)(sum.count * what->columns));
    plan_phase(p, sum_task, &sum, sizeof sum, sum.shares.tasks,
               finishing_local_bytes(&what->finishing));
}
