/* Transposed convolution. One product gives what each pixel of the image adds under every tap of
 * the window, and then each pixel of the result sums what falls on it. */
#include "cpu/conv.h"

#include <string.h>

/* [group, input, KH, KW, output] */
const uint8_t TRANSPOSED_ORDER[5] = {0, 1, 3, 4, 2};

/* Pixels of a row that are summed together, while they stay in cache. */
enum { SPAN_FLOATS = 8192 };

typedef struct overlap {
    conv_shape shape;
    place terms; /* [image, y, x, group, KH, KW, output] */
    place y;
    finishing finishing;
    int64_t span, spans; /* in each row */
    int64_t tasks;
} overlap;

/* Adds one row of the window, from the image row at `terms`, to pixels [first, end) of a row. */
static void add_window_row(const overlap *o, const dense_kernels *k, const float *terms, float *y,
                           int64_t first, int64_t end) {
    const conv_shape *s = &o->shape;
    const int64_t channels = s->groups * s->outputs;
    const int64_t group_floats = s->y.window * s->x.window * s->outputs;
    for (int64_t tap = 0; tap < s->x.window; tap++) {
        /* The image's pixel i falls on pixel i * stride + shift. */
        int64_t shift = conv_source(&s->x, 0, tap);
        int64_t i = piece_count(larger_of(first - shift, 0), s->x.stride);
        for (; i < s->x.input && i * s->x.stride + shift < end; i++) {
            const float *from = terms + i * s->groups * group_floats + tap * s->outputs;
            float *to = y + (i * s->x.stride + shift - first) * channels;
            for (int64_t g = 0; g < s->groups; g++)
                k->add(to + g * s->outputs, from + g * group_floats, s->outputs);
        }
    }
}

static void overlap_task(const void *params, int64_t task, const worker *w) {
    const overlap *o = params;
    const conv_shape *s = &o->shape;
    const dense_kernels *k = w->kernels->dense;
    const int64_t channels = s->groups * s->outputs;
    const int64_t row_floats = s->x.input * channels * s->y.window * s->x.window;
    const int64_t items = s->images * s->y.output * o->spans;
    const int64_t end = share_start(items, o->tasks, task + 1);
    for (int64_t item = share_start(items, o->tasks, task); item < end; item++) {
        int64_t row = item / o->spans;
        int64_t first = item % o->spans * o->span;
        int64_t pixels = smaller_of(o->span, s->x.output - first);
        int64_t pixel = row * s->x.output + first;
        float *y = place_to_write(w, &o->y) + pixel * channels;
        memset(y, 0, (size_t)(pixels * channels) * sizeof(float));
        for (int64_t tap = 0; tap < s->y.window; tap++) {
            int64_t source = conv_transpose_source(&s->y, row % s->y.output, tap);
            if (source < 0)
                continue;
            const float *terms = place_to_read(w, &o->terms) + tap * s->x.window * s->outputs +
                                 (row / s->y.output * s->y.input + source) * row_floats;
            add_window_row(o, k, terms, y, first, first + pixels);
        }
        if (o->finishing.in_registers) {
            const finish terms = finishing_terms(&o->finishing, w, pixel, 0);
            k->finish(&terms, y, channels, pixels, channels);
        }
        finishing_rest(&o->finishing, w, w->local, y, channels, pixel, pixels, 0, channels);
    }
}

static place plan_terms(planning *p, const conv_shape *s) {
    const view x = plan_dense(p, &p->step->operands[0], RUSH_F32, CHANNELS_LAST);
    const int64_t columns = s->y.window * s->x.window * s->outputs;
    const int64_t shape[2] = {s->images * s->y.input * s->x.input, s->groups * columns};
    const view terms = plan_scratch(p, RUSH_F32, 2, shape, NULL);
    const product what = {.rows = shape[0],
                          .columns = columns,
                          .depth = s->inputs,
                          .a = place_of(&x),
                          .a_stride = s->groups * s->inputs,
                          .b = plan_reordered_weights(p, s->groups, TRANSPOSED_ORDER),
                          .b_layout = {.count = 1,
                                       .channels = s->inputs,
                                       .taps = 1,
                                       .columns = columns,
                                       .channel_stride = columns,
                                       .column_stride = 1},
                          .c = place_of(&terms),
                          .c_stride = shape[1],
                          .batch_rank = 1,
                          .batch = {{s->groups, s->inputs, s->inputs * columns, columns}}};
    if (what.rows > 0)
        plan_product(p, &what);
    return place_of(&terms);
}

void plan_transposed(planning *p, const conv_shape *shape, const view *y) {
    const int64_t channels = shape->groups * shape->outputs;
    overlap o = {.shape = *shape, .terms = plan_terms(p, shape), .y = place_of(y)};
    o.finishing = plan_finishing(p, y, CHANNELS_LAST);
    o.span = smaller_of(shape->x.output, larger_of(1, SPAN_FLOATS / channels));
    o.spans = piece_count(shape->x.output, o.span);
    o.tasks = plan_task_count(p, shape->images * shape->y.output * o.spans,
                              (double)(o.span * (channels + 16)));
    plan_phase(p, overlap_task, &o, sizeof o, o.tasks, finishing_local_bytes(&o.finishing));
}
