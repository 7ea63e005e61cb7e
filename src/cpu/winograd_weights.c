/* The weights of Winograd's method. Transformed, they are several times the size of plain ones. So
 * they never outlast a call, but are made in cache, from the panels that the direct method reads.
 */
#include "cpu/winograd.h"

#include <string.h>

piece winograd_piece(const winograd *s, const worker *w, int64_t channel, int64_t channels,
                     int64_t column) {
    const int64_t window = s->shape.y.window * s->shape.x.window;
    return (piece){.matrix = place_to_read(w, &s->of.b),
                   .first = channel * window,
                   .depth = smaller_of(channels, s->shape.inputs - channel) * window,
                   .column = column,
                   .columns = smaller_of(s->strip, s->of.columns - column)};
}

const float *winograd_panel(const winograd *s, const worker *w, const piece *p) {
    if (!s->of.packed) {
        pack_piece(w->kernels->dense, &s->of, s->width, p, local_floats(w, s->panel_at));
        return local_floats(w, s->panel_at);
    }
    piece whole = *p;
    whole.column -= p->column % s->width;
    return packed_piece(&s->of, s->width, &whole) + p->column % s->width;
}

/* One phase of the windows in a panel whose rows are `width` apart. */
static winograd_windows phase_windows(const winograd *s, const float *panel, int64_t width,
                                      int64_t phase, int64_t channels, int64_t columns) {
    const int64_t side = s->seen.y.window;
    return (winograd_windows){.data = panel + ((phase >> 1) * side + (phase & 1)) * width,
                              .channels = channels,
                              .columns = columns,
                              .taps_down = phase_taps(s, phase >> 1),
                              .taps_across = phase_taps(s, phase & 1),
                              .channel_stride = side * side * width,
                              .down_stride = s->phases * side * width,
                              .across_stride = s->phases * width};
}

/* Where the points of those windows lie in local memory. */
static winograd_weights phase_points(const winograd *s, const worker *w, const winograd_windows *of,
                                     int64_t column, int64_t phase) {
    const int64_t across = of->taps_across > 1 ? s->point_floats : 0;
    const int64_t down = across > 0 ? WINOGRAD_PATCH * across : s->point_floats;
    const int64_t slot = s->keeps_weights ? column / s->strip * s->phases * s->phases + phase : 0;
    return (winograd_weights){.data =
                                  local_floats(w, s->weights_at + slot * phase_weight_floats(s)),
                              .width = s->strip,
                              .down_stride = of->taps_down > 1 ? down : 0,
                              .across_stride = across};
}

/* Also fills the depth with zeros to a whole unit. */
static void transform_weights(const winograd *s, const worker *w, const winograd_windows *from,
                              const winograd_weights *to) {
    const int64_t missing = -from->channels & (WINOGRAD_DEPTH_UNIT - 1);
    w->kernels->dense->winograd->weights(from, to);
    for (int64_t point = 0; missing > 0 && point < WINOGRAD_POINTS; point++)
        memset(to->data + point * s->point_floats + from->channels * s->strip, 0,
               (size_t)(missing * s->strip) * sizeof(float));
}

/* Gives each phase of the windows a channel of its own, as the folded image does. */
static const float *fold_weights(const winograd *s, const worker *w, const float *panel,
                                 int64_t columns) {
    const int64_t width = s->strip;
    const int64_t stride = s->shape.y.stride;
    const int64_t side = s->shape.y.window;
    float *folded = local_floats(w, s->inputs_at);
    memset(folded, 0, (size_t)(s->seen.inputs * s->taps * s->taps * width) * sizeof(float));
    for (int64_t c = 0; c < s->shape.inputs; c++) {
        for (int64_t tap = 0; tap < side * side; tap++, panel += s->width) {
            const int64_t y = tap / side;
            const int64_t x = tap % side;
            const int64_t channel = (c * stride + y % stride) * stride + x % stride;
            memcpy(folded + ((channel * s->taps + y / stride) * s->taps + x / stride) * width,
                   panel, (size_t)columns * sizeof(float));
        }
    }
    return folded;
}

void keep_weights(const winograd *s, const worker *w) {
    for (int64_t column = 0; column < s->of.columns; column += s->strip) {
        const piece all = winograd_piece(s, w, 0, s->shape.inputs, column);
        const float *panel = winograd_panel(s, w, &all);
        if (s->folds)
            panel = fold_weights(s, w, panel, all.columns);
        for (int64_t phase = 0; phase < s->phases * s->phases; phase++) {
            const winograd_windows from = phase_windows(s, panel, s->folds ? s->strip : s->width,
                                                        phase, s->seen.inputs, all.columns);
            const winograd_weights to = phase_points(s, w, &from, column, phase);
            transform_weights(s, w, &from, &to);
        }
    }
}

void multiply_by_piece(const winograd *s, const worker *w, const piece *p, winograd_products call) {
    const winograd_kernels *k = w->kernels->dense->winograd;
    const float *panel = s->keeps_weights ? w->local : winograd_panel(s, w, p);
    const int64_t channels = call.channels;
    call.channels = round_up(channels, WINOGRAD_DEPTH_UNIT);
    for (int64_t phase = 0; phase < s->phases * s->phases; phase++) {
        const winograd_windows from =
            phase_windows(s, panel, s->width, phase, channels, p->columns);
        call.weights = phase_points(s, w, &from, p->column, phase);
        call.points_down = WINOGRAD_PATCH - (from.taps_down < s->taps);
        call.points_across = WINOGRAD_PATCH - (from.taps_across < s->taps);
        if (s->in_registers) {
            k->multiply_windows(&call, &from);
            return;
        }
        if (!s->keeps_weights)
            transform_weights(s, w, &from, &call.weights);
        k->multiply(&call);
        call.inputs += s->panels * call.panel_stride;
        call.accumulates = true;
    }
}
