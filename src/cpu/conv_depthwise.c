/* Depthwise convolution, in which each channel of the result reads one channel of the image. */
#include "cpu/conv.h"

/* [KH, KW, channel] */
const uint8_t DEPTHWISE_ORDER[5] = {3, 4, 0, 1, 2};

enum { FEW_PIXELS = 100 };

typedef struct depthwise {
    conv_shape shape;
    view x;
    place weights, y;
    finishing finishing;
    int64_t slices; /* of the channels */
    int64_t tasks;
} depthwise;

static void convolve(const depthwise *d, const worker *w, int64_t row, int64_t first_channel,
                     int64_t channels) {
    const conv_shape *s = &d->shape;
    const int64_t all_channels = s->groups * s->outputs;
    const int64_t *strides = d->x.layout.strides;
    const int64_t top = conv_source(&s->y, row % s->y.output, 0);
    const int64_t first_tap = top < 0 ? piece_count(-top, s->y.dilation) : 0;
    const int64_t end_tap =
        smaller_of(s->y.window, piece_count(larger_of(s->y.input - top, 0), s->y.dilation));
    const int64_t pixel = row * s->x.output;
    const finish terms = finishing_terms(&d->finishing, w, pixel, first_channel);

    depthwise_row call = {.channels = channels,
                          .x_row_stride = strides[2] * s->y.dilation,
                          .x_pixel_stride = strides[3],
                          .x_width = s->x.input,
                          .tap_stride = all_channels,
                          .window_width = s->x.window,
                          .stride = s->x.stride,
                          .dilation = s->x.dilation,
                          .before = s->x.before,
                          .y = place_to_write(w, &d->y) + pixel * all_channels + first_channel,
                          .y_pixel_stride = all_channels,
                          .y_width = s->x.output,
                          .finish = &terms};
    if (first_tap < end_tap && s->x.input > 0) {
        call.window_rows = end_tap - first_tap;
        call.x = (const float *)view_data(w, &d->x) + row / s->y.output * strides[0] +
                 (top + first_tap * s->y.dilation) * strides[2] + first_channel;
        call.weights =
            place_to_read(w, &d->weights) + first_tap * s->x.window * all_channels + first_channel;
    }
    w->kernels->dense->depthwise(&call);
    finishing_rest(&d->finishing, w, w->local, call.y, all_channels, pixel, s->x.output,
                   first_channel, channels);
}

static void depthwise_task(const void *params, int64_t task, const worker *w) {
    const depthwise *d = params;
    const int64_t channels = d->shape.groups * d->shape.outputs;
    const int64_t lines = piece_count(channels, LINE_FLOATS);
    const int64_t rows = d->shape.images * d->shape.y.output;
    const int64_t items = rows * d->slices;
    const int64_t end = share_start(items, d->tasks, task + 1);
    for (int64_t item = share_start(items, d->tasks, task); item < end; item++) {
        int64_t slice = item / rows;
        int64_t first = share_start(lines, d->slices, slice) * LINE_FLOATS;
        int64_t last = smaller_of(channels, share_start(lines, d->slices, slice + 1) * LINE_FLOATS);
        convolve(d, w, item % rows, first, last - first);
    }
}

/* The image with each channel repeated for every output that reads it. */
static view plan_repeated(planning *p, const conv_shape *s, const view *x) {
    const int64_t shape[4] = {s->images, s->groups * s->outputs, s->y.input, s->x.input};
    const view repeated = plan_scratch(p, RUSH_F32, 4, shape, CHANNELS_LAST);
    view from = *x;
    view to = repeated;
    from.layout.rank = to.layout.rank = 5;
    to.layout.shape[1] = s->groups;
    to.layout.strides[1] = s->outputs;
    from.layout.shape[4] = to.layout.shape[4] = s->outputs;
    from.layout.strides[4] = 0;
    to.layout.strides[4] = 1;
    plan_copy(p, &to, &from);
    return repeated;
}

void plan_depthwise(planning *p, const conv_shape *shape, const view *y) {
    const view *x = &p->step->operands[0];
    depthwise d = {.shape = *shape, .y = place_of(y)};
    d.x = shape->outputs > 1 ? plan_repeated(p, shape, x) : plan_adjacent_channels(p, x);
    d.weights = plan_reordered_weights(p, shape->groups, DEPTHWISE_ORDER);
    d.finishing = plan_finishing(p, y, CHANNELS_LAST);

    const int64_t rows = shape->images * shape->y.output;
    const int64_t lines = piece_count(shape->groups * shape->outputs, LINE_FLOATS);
    const double line_cycles = (double)(shape->x.output * (shape->y.window * shape->x.window + 4));
    d.tasks = plan_task_count(p, rows * lines, line_cycles);
    /* A product divides few pixels by their channels, so this keeps them in the same caches. */
    const bool few = rows < 2 * p->threads || rows * shape->x.output < FEW_PIXELS;
    d.slices = few ? smaller_of(lines, smaller_of(d.tasks, p->threads)) : 1;
    d.tasks = smaller_of(d.tasks, rows * d.slices);
    plan_phase(p, depthwise_task, &d, sizeof d, d.tasks, finishing_local_bytes(&d.finishing));
}
