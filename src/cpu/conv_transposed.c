/* Transposed convolution. One product gives what each pixel of the image adds under every tap of
 * the window, and then each pixel of the result sums what falls on it. */
#include "cpu/conv.h"

#include <string.h>

/* [group, input, KH, KW, output] */
const uint8_t TRANSPOSED_ORDER[5] = {0, 1, 3, 4, 2};

/* Pixels of a row that are summed together, while they stay in cache. */
enum { SPAN_FLOATS = 8192 };

/* Images are taken in rounds, whose terms stay in the last cache. */
enum { ROUND_FLOATS = 1 << 20 };

typedef struct overlap {
    conv_shape shape; /* with the images of one round */
    int64_t first_image;
    place terms; /* [image, y, x, group, KH, KW, output] */
    place y;
    finishing finishing;
    int64_t span, spans; /* in each row */
    int64_t tasks;
} overlap;

/* As add_window_row, where the taps of a row lie side by side in the result as in the terms. */
static void add_adjacent_taps(const conv_shape *s, const dense_kernels *k, const float *terms,
                              float *y, int64_t first, int64_t end) {
    const conv_axis *a = &s->x;
    const int64_t pixel_floats = s->y.window * a->window * s->outputs;
    const int64_t least = piece_count(larger_of(first + a->before - a->window + 1, 0), a->stride);
    const int64_t most = smaller_of(a->input, piece_count(end + a->before, a->stride));
    /* Windows that overlap are taken far apart in time, or each would wait for the last's stores.
     */
    const int64_t apart = piece_count(a->window, a->stride);
    for (int64_t pass = 0; pass < apart; pass++) {
        for (int64_t i = least + pass; i < most; i += apart) {
            const int64_t start = conv_source(a, i, 0);
            const int64_t from = larger_of(start, first);
            k->add(y + (from - first) * s->outputs,
                   terms + i * pixel_floats + (from - start) * s->outputs,
                   (smaller_of(start + a->window, end) - from) * s->outputs);
        }
    }
}

/* Adds one row of the window, from the image row at `terms`, to pixels [first, end) of a row. */
static void add_window_row(const overlap *o, const dense_kernels *k, const float *terms, float *y,
                           int64_t first, int64_t end) {
    const conv_shape *s = &o->shape;
    if (s->groups == 1 && s->x.dilation == 1) {
        add_adjacent_taps(s, k, terms, y, first, end);
        return;
    }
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
        int64_t pixel = (o->first_image * s->y.output + row) * s->x.output + first;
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

/* The product that gives the terms, less its rows and its result. */
static product describe_terms(planning *p, const conv_shape *s) {
    const view x = plan_dense(p, &p->step->operands[0], RUSH_F32, CHANNELS_LAST);
    const int64_t columns = s->y.window * s->x.window * s->outputs;
    return (product){.columns = columns,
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
                     .c_stride = s->groups * columns,
                     .batch_rank = 1,
                     .batch = {{s->groups, s->inputs, s->inputs * columns, columns}}};
}

void plan_transposed(planning *p, const conv_shape *shape, const view *y) {
    const int64_t channels = shape->groups * shape->outputs;
    const int64_t pixels = shape->y.input * shape->x.input;
    product terms = describe_terms(p, shape);
    const int64_t most_images = larger_of(1, ROUND_FLOATS / (pixels * terms.c_stride));
    const sharing rounds = {shape->images, piece_count(shape->images, most_images)};
    const view scratch = plan_scratch(
        p, RUSH_F32, 3,
        (int64_t[]){piece_count(rounds.items, rounds.tasks), pixels, terms.c_stride}, NULL);
    terms.c = place_of(&scratch);

    overlap o = {.shape = *shape, .terms = terms.c, .y = place_of(y)};
    o.finishing = plan_finishing(p, y, CHANNELS_LAST);
    o.span = smaller_of(shape->x.output, larger_of(1, SPAN_FLOATS / channels));
    o.spans = piece_count(shape->x.output, o.span);
    for (int64_t round = 0; round < rounds.tasks; round++) {
        const item_range images = share_of(rounds, round);
        o.first_image = images.first;
        o.shape.images = images.end - images.first;
        terms.rows = o.shape.images * pixels;
        plan_product(p, &terms);
        terms.a.offset += terms.rows * terms.a_stride * (int64_t)sizeof(float);
        o.tasks = plan_task_count(p, o.shape.images * shape->y.output * o.spans,
                                  (double)(o.span * (channels + 16)));
        plan_phase(p, overlap_task, &o, sizeof o, o.tasks, finishing_local_bytes(&o.finishing));
    }
}
