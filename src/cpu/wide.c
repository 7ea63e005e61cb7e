/* The dense operators on 64-bit elements. Each comes to sums of multiples of rows.
 */
#include "cpu/wide.h"

#include <math.h>
#include <string.h>

enum { WIDE_BYTES = 8 };

/* A block of the result, and the depth for which the right operand's part of it stays in cache. */
enum { BLOCK_ROWS = 32, BLOCK_COLUMNS = 128, BLOCK_DEPTH = 128 };

static char *element_at(const worker *w, const place *p, int64_t index) {
    return (char *)w->buffers[p->buffer] + p->offset + index * WIDE_BYTES;
}

typedef struct wide_product {
    product of;
    add_rows_fn *add_rows;
    int64_t row_blocks, column_blocks, blocks, tasks;
} wide_product;

static void multiply_block(const wide_product *s, const worker *w, int64_t index) {
    const product *p = &s->of;
    const int64_t column = index % s->column_blocks * BLOCK_COLUMNS;
    const int64_t columns = smaller_of(BLOCK_COLUMNS, p->columns - column);
    const int64_t row = index / s->column_blocks % s->row_blocks * BLOCK_ROWS;
    const int64_t end = smaller_of(row + BLOCK_ROWS, p->rows);
    const batch_offsets at = batch_position(p, index / s->column_blocks / s->row_blocks);

    for (int64_t i = row; i < end; i++)
        memset(element_at(w, &p->c, at.c + i * p->c_stride + column), 0,
               (size_t)columns * WIDE_BYTES);
    for (int64_t k = 0; k < p->depth; k += BLOCK_DEPTH)
        for (int64_t i = row; i < end; i++)
            s->add_rows(element_at(w, &p->c, at.c + i * p->c_stride + column),
                        element_at(w, &p->a, at.a + i * p->a_stride + k),
                        element_at(w, &p->b, at.b + k * p->columns + column), p->columns,
                        smaller_of(BLOCK_DEPTH, p->depth - k), columns);
}

static void wide_product_task(const void *params, int64_t task, const worker *w) {
    const wide_product *s = params;
    const int64_t end = share_start(s->blocks, s->tasks, task + 1);
    for (int64_t index = share_start(s->blocks, s->tasks, task); index < end; index++)
        multiply_block(s, w, index);
}

void plan_wide_product(planning *p, const product *what, dtype t) {
    const dense_kernels *k = p->kernels->dense;
    wide_product s = {.of = *what,
                      .add_rows = t == RUSH_F64 ? k->add_real_rows : k->add_integer_rows,
                      .row_blocks = piece_count(what->rows, BLOCK_ROWS),
                      .column_blocks = piece_count(what->columns, BLOCK_COLUMNS)};
    s.blocks = batch_count(what) * s.row_blocks * s.column_blocks;
    int64_t elements =
        smaller_of(what->rows, BLOCK_ROWS) * smaller_of(what->columns, BLOCK_COLUMNS);
    s.tasks = plan_task_count(p, s.blocks, (double)elements * (double)(what->depth + 1) / 2);
    plan_phase(p, wide_product_task, &s, sizeof s, s.tasks, 0);
}

typedef struct wide_conv {
    conv_shape shape;
    bool transposed;
    place x, weights, y; /* the weights are [KH, KW, group, input, output] */
    int64_t pixels, tasks;
} wide_conv;

static int64_t tap_source(const wide_conv *c, const conv_axis *a, int64_t output, int64_t tap) {
    if (c->transposed)
        return conv_transpose_source(a, output, tap);
    int64_t source = conv_source(a, output, tap);
    return source < a->input ? source : -1;
}

static void convolve_pixel(const wide_conv *c, const worker *w, int64_t pixel) {
    const conv_shape *s = &c->shape;
    const int64_t row = pixel / s->x.output;
    double *y = (double *)element_at(w, &c->y, pixel * s->groups * s->outputs);
    memset(y, 0, (size_t)(s->groups * s->outputs) * WIDE_BYTES);
    for (int64_t tap = 0; tap < s->y.window * s->x.window && s->inputs > 0; tap++) {
        int64_t i = tap_source(c, &s->y, row % s->y.output, tap / s->x.window);
        int64_t j = tap_source(c, &s->x, pixel % s->x.output, tap % s->x.window);
        if (i < 0 || j < 0)
            continue;
        int64_t source = (row / s->y.output * s->y.input + i) * s->x.input + j;
        for (int64_t g = 0; g < s->groups; g++)
            w->kernels->dense->add_real_rows(
                y + g * s->outputs, element_at(w, &c->x, (source * s->groups + g) * s->inputs),
                element_at(w, &c->weights, (tap * s->groups + g) * s->inputs * s->outputs),
                s->outputs, s->inputs, s->outputs);
    }
}

static void wide_conv_task(const void *params, int64_t task, const worker *w) {
    const wide_conv *c = params;
    const int64_t end = share_start(c->pixels, c->tasks, task + 1);
    for (int64_t pixel = share_start(c->pixels, c->tasks, task); pixel < end; pixel++)
        convolve_pixel(c, w, pixel);
}

void plan_wide_conv(planning *p, const conv_shape *shape, bool transposed) {
    static const uint8_t orders[2][5] = {{3, 4, 0, 2, 1}, {3, 4, 0, 1, 2}};
    const view x = plan_dense(p, &p->step->operands[0], RUSH_F64, CHANNELS_LAST);
    view weights = p->step->operands[1];
    weights.layout = grouped_weights(&weights.layout, shape->groups);
    weights = plan_dense(p, &weights, RUSH_F64, orders[transposed]);
    const view y = plan_result(p, RUSH_F64, CHANNELS_LAST);
    wide_conv c = {.shape = *shape,
                   .transposed = transposed,
                   .x = place_of(&x),
                   .weights = place_of(&weights),
                   .y = place_of(&y),
                   .pixels = shape->images * shape->y.output * shape->x.output};
    c.tasks = plan_task_count(p, c.pixels, (double)layout_count(&weights.layout));
    plan_phase(p, wide_conv_task, &c, sizeof c, c.tasks, 0);
    plan_finish(p, &y);
}

typedef struct wide_weight_grad {
    conv_shape shape;
    place x, dy, dw; /* dy is row-major, and the others are channels-last */
    sharing taps;    /* of every filter */
} wide_weight_grad;

static void correlate_tap(const wide_weight_grad *c, const worker *w, int64_t index) {
    const conv_shape *s = &c->shape;
    const int64_t channels = s->groups * s->inputs;
    const int64_t filter = index / s->x.window / s->y.window;
    const int64_t down = index / s->x.window % s->y.window;
    const item_range rows = conv_outputs_inside(&s->y, down);
    const item_range columns = conv_outputs_inside(&s->x, index % s->x.window);
    char *sums = element_at(w, &c->dw, index * s->inputs);
    memset(sums, 0, (size_t)s->inputs * WIDE_BYTES);
    for (int64_t image = 0; image < s->images && columns.first < columns.end; image++) {
        for (int64_t y = rows.first; y < rows.end; y++) {
            int64_t line = (image * s->groups * s->outputs + filter) * s->y.output + y;
            int64_t pixel = (image * s->y.input + conv_source(&s->y, y, down)) * s->x.input +
                            conv_source(&s->x, columns.first, index % s->x.window);
            w->kernels->dense->add_real_rows(
                sums, element_at(w, &c->dy, line * s->x.output + columns.first),
                element_at(w, &c->x, pixel * channels + filter / s->outputs * s->inputs),
                s->x.stride * channels, columns.end - columns.first, s->inputs);
        }
    }
}

static void wide_weight_grad_task(const void *params, int64_t task, const worker *w) {
    const wide_weight_grad *c = params;
    const item_range range = share_of(c->taps, task);
    for (int64_t index = range.first; index < range.end; index++)
        correlate_tap(c, w, index);
}

void plan_wide_weight_grad(planning *p, const conv_shape *shape) {
    const view x = plan_dense(p, &p->step->operands[0], RUSH_F64, CHANNELS_LAST);
    const view dy = plan_dense(p, &p->step->operands[1], RUSH_F64, NULL);
    const view dw = plan_result(p, RUSH_F64, CHANNELS_LAST);
    wide_weight_grad c = {
        .shape = *shape, .x = place_of(&x), .dy = place_of(&dy), .dw = place_of(&dw)};
    c.taps = plan_sharing(p, layout_count(&dw.layout) / shape->inputs,
                          (double)(shape->images * shape->y.output * shape->x.output) *
                              (double)shape->inputs);
    plan_phase(p, wide_weight_grad_task, &c, sizeof c, c.taps.tasks, 0);
    plan_finish(p, &dw);
}

typedef struct wide_attention {
    view q, k, v, y; /* dense; the keys are [B, G, D, S] in memory */
    view mask, kept;
    bool masked, drops, causal;
    double scale;
    int64_t rows, tasks;
} wide_attention;

/* Where a row of the scores starts in a mask. */
static int64_t row_start(const layout *l, int64_t row) {
    return row / l->shape[2] / l->shape[1] * l->strides[0] +
           row / l->shape[2] % l->shape[1] * l->strides[1] + row % l->shape[2] * l->strides[2];
}

static void drop_weights(const wide_attention *a, const worker *w, int64_t row, double *weights,
                         int64_t count) {
    const uint8_t *kept = (const uint8_t *)view_data(w, &a->kept) + row_start(&a->kept.layout, row);
    for (int64_t s = 0; s < count; s++)
        weights[s] *= kept[s * a->kept.layout.strides[3]] != 0;
}

static void add_mask(const wide_attention *a, const worker *w, int64_t row, double *scores,
                     int64_t count) {
    const layout *l = &a->mask.layout;
    const int64_t first = row_start(l, row);
    const void *mask = view_data(w, &a->mask);
    for (int64_t s = 0; s < count; s++) {
        int64_t at = first + s * l->strides[3];
        if (l->dtype == RUSH_BOOL)
            scores[s] += ((const uint8_t *)mask)[at] ? 0 : -INFINITY;
        else
            scores[s] += ((const double *)mask)[at];
    }
}

static void attend_row(const wide_attention *a, const worker *w, int64_t row) {
    const int64_t *queries = a->q.layout.shape;
    const int64_t *values = a->v.layout.shape;
    const int64_t group = row / queries[2] / (queries[1] / values[1]);
    const int64_t count = a->causal ? smaller_of(values[2], row % queries[2] + 1) : values[2];
    double *scores = w->local;
    double *y = (double *)view_data(w, &a->y) + row * values[3];
    memset(y, 0, (size_t)values[3] * WIDE_BYTES);
    if (count == 0)
        return;

    memset(scores, 0, (size_t)count * WIDE_BYTES);
    if (queries[3] > 0)
        w->kernels->dense->add_real_rows(
            scores, (const double *)view_data(w, &a->q) + row * queries[3],
            (const double *)view_data(w, &a->k) + group * queries[3] * values[2], values[2],
            queries[3], count);
    for (int64_t s = 0; s < count; s++)
        scores[s] *= a->scale;
    if (a->masked)
        add_mask(a, w, row, scores, count);

    double largest = -INFINITY;
    for (int64_t s = 0; s < count; s++)
        largest = scores[s] > largest ? scores[s] : largest;
    double sum = 0;
    for (int64_t s = 0; s < count; s++) {
        scores[s] = exp(scores[s] - (largest == -INFINITY ? 0 : largest));
        sum += scores[s];
    }
    if (a->drops)
        drop_weights(a, w, row, scores, count);
    w->kernels->dense->add_real_rows(
        y, scores, (const double *)view_data(w, &a->v) + group * values[2] * values[3], values[3],
        count, values[3]);
    for (int64_t e = 0; e < values[3]; e++)
        y[e] = sum == 0 ? 0 : y[e] / sum;
}

static void wide_attention_task(const void *params, int64_t task, const worker *w) {
    const wide_attention *a = params;
    const int64_t end = share_start(a->rows, a->tasks, task + 1);
    for (int64_t row = share_start(a->rows, a->tasks, task); row < end; row++)
        attend_row(a, w, row);
}

void plan_wide_attention(planning *p) {
    static const uint8_t keys_innermost[4] = {0, 1, 3, 2};
    const step *s = p->step;
    wide_attention a = {.masked = s->node->is.operand_count > ATTENTION_MASK,
                        .drops = s->node->is.operand_count > ATTENTION_KEPT,
                        .causal = s->attrs[0] != 0,
                        .scale = s->node->is.reals[0]};
    a.q = plan_dense(p, &s->operands[0], RUSH_F64, NULL);
    a.k = plan_dense(p, &s->operands[1], RUSH_F64, keys_innermost);
    a.v = plan_dense(p, &s->operands[2], RUSH_F64, NULL);
    a.y = plan_result(p, RUSH_F64, NULL);
    const int64_t *q = a.q.layout.shape;
    const int64_t *v = a.v.layout.shape;
    const int64_t scores[4] = {q[0], q[1], q[2], v[2]};
    for (int i = ATTENTION_MASK; i < s->node->is.operand_count; i++) {
        view *spread = i == ATTENTION_MASK ? &a.mask : &a.kept;
        *spread = s->operands[i];
        spread->layout = layout_broadcast(&spread->layout, 4, scores);
    }
    a.rows = q[0] * q[1] * q[2];
    a.tasks = plan_task_count(p, a.rows, (double)v[2] * (double)(q[3] + v[3] + 40));
    plan_phase(p, wide_attention_task, &a, sizeof a, a.tasks, (size_t)v[2] * WIDE_BYTES);
    plan_finish(p, &a.y);
}
