/* Depthwise convolution, in which each channel of the result reads one channel of the image. */
#include "cpu/conv.h"

/* [KH, KW, channel] */
const uint8_t DEPTHWISE_ORDER[5] = {3, 4, 0, 1, 2};

enum { FEW_PIXELS = 100 };

/* A plain convolution has one phase along each axis. */
typedef struct axis_phases {
    const conv_phase *list;
    int64_t count;
} axis_phases;

typedef struct depthwise {
    conv_shape shape;
    axis_phases down, across;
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
    const conv_phase *down = &d->down.list[row % s->y.output % d->down.count];
    const int64_t gap = down->plain.dilation;
    const int64_t top = conv_source(&down->plain, row % s->y.output / d->down.count, 0);
    const item_range taps = conv_taps_inside(&down->plain, row % s->y.output / d->down.count);
    const int64_t pixel = row * s->x.output;
    float *y = place_to_write(w, &d->y) + pixel * all_channels + first_channel;

    for (int64_t phase = 0; phase < d->across.count; phase++) {
        const conv_phase *across = &d->across.list[phase];
        finish terms = finishing_terms(&d->finishing, w, pixel + phase, first_channel);
        terms.residual_stride *= d->across.count;
        depthwise_row call = {.channels = channels,
                              .x_row_stride = strides[2] * gap,
                              .x_pixel_stride = strides[3],
                              .x_width = s->x.input,
                              .tap_stride = across->tap_step * all_channels,
                              .tap_row_stride = down->tap_step * s->x.window * all_channels,
                              .window_width = across->plain.window,
                              .stride = across->plain.stride,
                              .dilation = across->plain.dilation,
                              .before = across->plain.before,
                              .y = y + phase * all_channels,
                              .y_pixel_stride = d->across.count * all_channels,
                              .y_width = across->plain.output,
                              .finish = &terms};
        if (taps.first < taps.end && call.window_width > 0 && s->x.input > 0) {
            const int64_t tap_row = down->first_tap + taps.first * down->tap_step;
            call.window_rows = taps.end - taps.first;
            call.x = (const float *)view_data(w, &d->x) + row / s->y.output * strides[0] +
                     (top + taps.first * gap) * strides[2] + first_channel;
            call.weights = place_to_read(w, &d->weights) +
                           (tap_row * s->x.window + across->first_tap) * all_channels +
                           first_channel;
        }
        w->kernels->dense->depthwise(&call);
    }
    finishing_rest(&d->finishing, w, w->local, y, all_channels, pixel, s->x.output, first_channel,
                   channels);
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

view plan_depthwise_image(planning *p, const conv_shape *s) {
    const view *x = &p->step->operands[0];
    if (s->outputs == 1)
        return plan_adjacent_channels(p, x);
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

static axis_phases plan_phases(planning *p, const conv_axis *a, bool transposed) {
    const int64_t count = transposed ? smaller_of(a->stride, a->output) : 1;
    conv_phase *list = plan_table(p, (size_t)count, sizeof *list);
    for (int64_t i = 0; list && i < count; i++)
        list[i] = transposed ? transposed_phase(a, i) : (conv_phase){.plain = *a, .tap_step = 1};
    return (axis_phases){list, count};
}

void plan_depthwise(planning *p, const conv_shape *shape, bool transposed, const view *y) {
    depthwise d = {.shape = *shape, .y = place_of(y)};
    d.down = plan_phases(p, &shape->y, transposed);
    d.across = plan_phases(p, &shape->x, transposed);
    d.x = plan_depthwise_image(p, shape);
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
