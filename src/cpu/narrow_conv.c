/* A convolution on a narrow tile: each window is gathered and rounded as a row of a matmul. */
#include "cpu/narrow.h"

#include "passes/views.h"

/* What it costs to gather and round an element, as a count of the f32 tile's columns; and how much
 * faster than that tile Winograd's method is. */
#define ROUNDING_COLUMNS 12.0
#define WINOGRAD_SPEED 2.3

/* With fewer, the runs to gather are too short. */
enum { CHANNELS_MIN = 8 };

const narrow_tile *narrow_conv_tile(const kernel_table *k, value n, dtype left, dtype right) {
    const operation *conv = &node_main(n)->is;
    const dim *shape = conv->operands[1]->type.shape;
    if (conv->op != OP_CONV || conv->attrs[CONV_GROUPS] != 1 || !dims_are_numbers(shape, 4) ||
        shape[1] < CHANNELS_MIN ||
        (double)shape[1] * (double)shape[2] * (double)shape[3] > INT32_MAX)
        return NULL;
    const narrow_tile *t = narrow_tile_for(k, left, right, shape[1] * shape[2] * shape[3]);
    if (!t)
        return NULL;
    bool winograd = shape[2] == 3 && shape[3] == 3;
    for (int i = CONV_STRIDE; i < CONV_BEFORE; i++)
        winograd = winograd && conv->attrs[i] == 1;
    const double narrow = (double)round_up(shape[0], t->columns) / t->speed + ROUNDING_COLUMNS;
    return narrow < (double)shape[0] / (winograd ? WINOGRAD_SPEED : 1) ? t : NULL;
}

status prepare_narrow_conv(const kernel_table *k, value n, prepared *result) {
    const constant *c = constant_right_operand(n);
    const narrow_tile *t = c ? narrow_conv_tile(k, n, RUSH_F32, c->layout.dtype) : NULL;
    if (!t)
        return RUSH_OK;
    const layout *l = &c->layout;
    const nest depth = {{l->shape[2], l->shape[3], l->shape[1]},
                        {l->strides[2], l->strides[3], l->strides[1]}};
    return prepare_narrow_panels(k, t, c, &depth, 0, result);
}

void gather_window(const windows *from, const worker *w, int64_t pixel, float *to) {
    const conv_shape *s = &from->shape;
    const int64_t *strides = from->image.layout.strides;
    const int64_t line = pixel / s->x.output;
    const float *image =
        (const float *)view_data(w, &from->image) + line / s->y.output * strides[0];
    const size_t bytes = (size_t)s->inputs * sizeof(float);
    for (int64_t i = 0; i < s->y.window; i++) {
        const int64_t y = conv_source(&s->y, line % s->y.output, i);
        for (int64_t j = 0; j < s->x.window; j++, to += s->inputs) {
            const int64_t x = conv_source(&s->x, pixel % s->x.output, j);
            if (y < 0 || y >= s->y.input || x < 0 || x >= s->x.input)
                memset(to, 0, bytes);
            else
                memcpy(to, image + y * strides[2] + x * strides[3], bytes);
        }
    }
}

static bool is_pointwise(const conv_axis *a) {
    return a->window == 1 && a->stride == 1 && a->before == 0 && a->output == a->input;
}

void plan_narrow_conv(planning *p, const narrow_tile *t, const conv_shape *shape, const view *y) {
    const step *s = p->step;
    const windows rows = {*shape, plan_adjacent_channels(p, &s->operands[0])};
    product what = {.rows = shape->images * shape->y.output * shape->x.output,
                    .columns = shape->outputs,
                    .depth = shape->inputs * shape->y.window * shape->x.window,
                    .a = place_of(&rows.image),
                    .a_stride = shape->inputs,
                    .b = {.fixed = s->prepared.state},
                    .packed = s->prepared.state != NULL,
                    .c = place_of(y),
                    .c_stride = shape->outputs,
                    .finishing = plan_finishing(p, y, CHANNELS_LAST)};
    if (!what.packed) {
        const view weights = plan_dense(p, &s->operands[1], t->dtype, CHANNELS_LAST);
        what.b = place_of(&weights);
        what.b_layout = (weight_layout){.channel_stride = 1, .column_stride = what.depth};
    }
    const bool is_matmul = is_pointwise(&shape->y) && is_pointwise(&shape->x) &&
                           layout_is_dense(&rows.image.layout, CHANNELS_LAST);
    plan_narrow_product(
        p, &(narrow_product){.of = what, .tile = t, .has_windows = !is_matmul, .windows = rows});
}
