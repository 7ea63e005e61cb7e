/* The batching rules for average pooling, adaptive pooling, resizing and their transposes. Each
 * output pixel is a weighted sum of *taps*, which the graph finds as cpu/taps.c does for one size.
 */
#include "passes/batch/layers.h"
#include "passes/batch/rules.h"

typedef struct blend {
    batcher *batcher;
    opcode op; /* avg_pool, adaptive_pool or resize */
    const operation *is;
    bool transposed, single; /* the latter if positions are computed in f32 */
    pixel_space image, output;
    value at[IMAGE_RANK]; /* each output pixel's coordinates */
} blend;

/* A size, for each output pixel. */
static value size_at(const blend *s, dim size) {
    return batch_size_by_row(s->batcher, size, s->output.size);
}

static value emit_min(graph *g, value a, value b) {
    return emit_binary(g, OP_MIN, a, b);
}

static value at_least_zero(graph *g, value x) {
    return emit_binary(g, OP_MAX, x, emit_number(g, x, 0));
}

/* One side of the box that each output averages. */
typedef struct span {
    value first, count, divisor;
} span;

static span window_span(const blend *s, int side) {
    graph *g = s->batcher->to;
    const dim *attrs = s->is->attrs;
    value inputs = size_at(s, s->image.shape[IMAGE_HEIGHT + side]);
    value padding = size_at(s, attrs[POOL_PADDING + side]);
    value start = emit_mul(g, s->at[IMAGE_HEIGHT + side], size_at(s, attrs[POOL_STRIDE + side]));
    start = emit_sub(g, start, padding);
    value stop = emit_min(g, emit_add(g, start, size_at(s, attrs[POOL_WINDOW + side])),
                          emit_add(g, inputs, padding));
    span box = {.first = at_least_zero(g, start)};
    box.count = emit_sub(g, emit_min(g, stop, inputs), box.first);
    box.divisor = attrs[POOL_COUNT_PADDING] ? emit_sub(g, stop, start) : box.count;
    if (attrs[POOL_DIVISOR] != 0)
        box.divisor = size_at(s, side == 0 ? 1 : attrs[POOL_DIVISOR]);
    return box;
}

static span adaptive_span(const blend *s, int side) {
    graph *g = s->batcher->to;
    value inputs = size_at(s, s->image.shape[IMAGE_HEIGHT + side]);
    value outputs = size_at(s, s->output.shape[IMAGE_HEIGHT + side]);
    value scaled = emit_mul(g, s->at[IMAGE_HEIGHT + side], inputs);
    value first = emit_div(g, scaled, outputs);
    value last = emit_div(g, emit_offset(g, emit_add(g, scaled, inputs), -1), outputs);
    value count = emit_offset(g, emit_sub(g, last, first), 1);
    return (span){first, count, count};
}

/* The boxes differ in size, so each one's taps are a segment. */
static value average_boxes(const blend *s, value pixels) {
    batcher *b = s->batcher;
    graph *g = b->to;
    span (*find_span)(const blend *, int) = s->op == OP_AVG_POOL ? window_span : adaptive_span;
    const span down = find_span(s, 0);
    const span across = find_span(s, 1);
    value counts = emit_mul(g, down.count, across.count);
    value offsets = emit_pad(g, emit_along(g, OP_CUMSUM, counts, 0), 0, 1, 0, 0);
    const dim taps = batch_bind_count(b, emit_along(g, OP_SUM, counts, 0));
    value owner = emit_segment_ids(g, offsets, taps);

    /* A pixel's index is linear in its coordinates, so three of them give those of a box. */
    value at[IMAGE_RANK] = {s->at[IMAGE_BATCH], NULL, down.first, across.first};
    value corner = pixel_index(b, &s->image, s->output.size, at);
    value index = emit_take(g, corner, owner, 0);
    value place = emit_sub(g, emit_iota(g, taps, 0, 1), emit_take(g, offsets, owner, 0));
    value width = emit_take(g, across.count, owner, 0);
    for (int axis = IMAGE_HEIGHT; axis < IMAGE_RANK; axis++) {
        value first = at[axis];
        at[axis] = emit_offset(g, first, 1);
        value stride = emit_sub(g, pixel_index(b, &s->image, s->output.size, at), corner);
        at[axis] = first;
        value steps = emit_binary(g, axis == IMAGE_HEIGHT ? OP_DIV : OP_REM, place, width);
        index = emit_add(g, index, emit_mul(g, steps, emit_take(g, stride, owner, 0)));
    }

    value divisor = emit_cast(g, emit_mul(g, down.divisor, across.divisor), pixels->type.dtype);
    divisor = align_rows(g, divisor, 2);
    if (s->transposed)
        return add_at_pixels(b, &s->image, 0, index,
                             emit_take(g, emit_div(g, pixels, divisor), owner, 0));
    value sums = emit_segment_reduce(g, emit_take(g, pixels, index, 0), offsets, SCATTER_ADD);
    return emit_div(g, sums, divisor);
}

/* Positions are f64. Rounding the result of each operation gives what f32 arithmetic would. */
static value to_single(graph *g, value x) {
    return emit_cast(g, emit_cast(g, x, RUSH_F32), RUSH_F64);
}

static value rounded(const blend *s, value x) {
    return s->single ? to_single(s->batcher->to, x) : x;
}

static value real_size_at(const blend *s, dim size) {
    return emit_cast(s->batcher->to, size_at(s, size), RUSH_F64);
}

static value holds_at(const blend *s, dim condition) {
    return emit_cast(s->batcher->to, size_at(s, condition), RUSH_BOOL);
}

static dim both(graph *g, size_op op, dim a, dim b) {
    return size_apply(g->sizes, op, a, b);
}

static value size_ratio(const blend *s, dim inputs, dim outputs) {
    return emit_div(s->batcher->to, real_size_at(s, inputs), real_size_at(s, outputs));
}

static value inputs_per_output(const blend *s, int side) {
    const double scale = s->is->reals[side];
    if (scale > 0)
        return graph_real(s->batcher->to, RUSH_F64, 1 / scale);
    return size_ratio(s, s->image.shape[IMAGE_HEIGHT + side], s->output.shape[IMAGE_HEIGHT + side]);
}

/* One side's taps, [output pixels, taps] each. There are no weights for a single tap. */
typedef struct side_taps {
    value positions, weights;
} side_taps;

/* PyTorch picks nearest pixels another way for a small image, though not for a signal: always in
 * f32, and ignoring the given scale on a side that stays or doubles. */
static side_taps nearest_taps(const blend *s, int side) {
    graph *g = s->batcher->to;
    const dim *output = s->output.shape + IMAGE_HEIGHT;
    const dim inputs = s->image.shape[IMAGE_HEIGHT + side];
    const dim tall = both(g, SIZE_LT, 2, size_add(g, output[0], s->image.shape[IMAGE_HEIGHT]));
    const dim small =
        both(g, SIZE_AND, tall, both(g, SIZE_LE, size_add(g, output[0], output[1]), 128));
    value ratio = inputs_per_output(s, side);
    value center = emit_cast(g, s->at[IMAGE_HEIGHT + side], RUSH_F64);
    if (s->is->attrs[RESIZE_MODE] == RESIZE_NEAREST_EXACT) {
        center = emit_offset(g, center, 0.5);
    } else if (s->is->reals[side] > 0) {
        const dim plain = both(g, SIZE_OR, both(g, SIZE_EQ, output[side], inputs),
                               both(g, SIZE_EQ, output[side], size_mul(g, 2, inputs)));
        ratio = emit_where(g, holds_at(s, both(g, SIZE_AND, small, plain)),
                           size_ratio(s, inputs, output[side]), ratio);
    }
    ratio = s->single ? to_single(g, ratio)
                      : emit_where(g, holds_at(s, small), to_single(g, ratio), ratio);
    value position = emit_unary(g, OP_FLOOR, to_single(g, emit_mul(g, center, ratio)));
    return (side_taps){align_rows(g, position, 2), NULL};
}

static value source_position(const blend *s, int side) {
    graph *g = s->batcher->to;
    value at = emit_cast(g, s->at[IMAGE_HEIGHT + side], RUSH_F64);
    if (s->is->attrs[RESIZE_ALIGN_CORNERS]) {
        const dim gaps = size_sub(g, s->output.shape[IMAGE_HEIGHT + side], 1);
        value ratio = size_ratio(s, size_sub(g, s->image.shape[IMAGE_HEIGHT + side], 1),
                                 both(g, SIZE_LARGER, gaps, 1));
        return rounded(s, emit_mul(g, rounded(s, ratio), at));
    }
    value scaled = emit_mul(g, rounded(s, inputs_per_output(s, side)), emit_offset(g, at, 0.5));
    return rounded(s, emit_offset(g, scaled, -0.5));
}

/* Keys's cubic with a = -0.75, at distances of at most 2. */
static value cubic_weights(graph *g, value d) {
    const double a = -0.75;
    value near = emit_mul(g, emit_offset(g, emit_scale(g, d, a + 2), -(a + 3)), emit_square(g, d));
    value far = emit_offset(g, emit_mul(g, emit_offset(g, emit_scale(g, d, a), -5 * a), d), 8 * a);
    return emit_where(g, emit_binary(g, OP_LE, d, emit_number(g, d, 1)), emit_offset(g, near, 1),
                      emit_offset(g, emit_mul(g, far, d), -4 * a));
}

static side_taps smooth_taps(const blend *s, int side) {
    graph *g = s->batcher->to;
    const bool linear = s->is->attrs[RESIZE_MODE] == RESIZE_LINEAR;
    const dim inputs = s->image.shape[IMAGE_HEIGHT + side];
    const dim stays = both(g, SIZE_EQ, inputs, s->output.shape[IMAGE_HEIGHT + side]);
    value own = emit_cast(g, s->at[IMAGE_HEIGHT + side], RUSH_F64);
    if (linear && stays == 1)
        return (side_taps){align_rows(g, own, 2), NULL};
    value position = source_position(s, side);
    if (linear)
        position = emit_where(g, holds_at(s, stays), own, at_least_zero(g, position));
    value below =
        emit_min(g, emit_unary(g, OP_FLOOR, position), real_size_at(s, size_sub(g, inputs, 1)));
    value fraction = emit_min(g, emit_sub(g, position, below), emit_number(g, below, 1));

    value steps = emit_cast(g, emit_iota(g, linear ? 2 : 4, linear ? 0 : -1, 1), RUSH_F64);
    value distance = emit_unary(g, OP_ABS, emit_sub(g, align_rows(g, fraction, 2), steps));
    return (side_taps){emit_add(g, align_rows(g, below, 2), steps),
                       linear ? emit_complement(g, distance) : cubic_weights(g, distance)};
}

/* Every output has as many taps: [output pixels, rows, columns]. */
static value resize(const blend *s, value pixels) {
    batcher *b = s->batcher;
    graph *g = b->to;
    const bool nearest = s->is->attrs[RESIZE_MODE] < RESIZE_LINEAR;
    value at[IMAGE_RANK] = {s->at[IMAGE_BATCH]};
    value weights = NULL;
    for (int side = 0; side < 2; side++) {
        const side_taps taps = (nearest ? nearest_taps : smooth_taps)(s, side);
        value last = real_size_at(s, size_sub(g, s->image.shape[IMAGE_HEIGHT + side], 1));
        value inside = emit_min(g, at_least_zero(g, taps.positions), align_rows(g, last, 2));
        at[IMAGE_HEIGHT + side] = emit_unsqueeze(g, emit_cast(g, inside, RUSH_I64), 2 - side);
        if (!taps.weights)
            continue;
        value own = emit_unsqueeze(g, emit_cast(g, taps.weights, pixels->type.dtype), 2 - side);
        weights = weights ? emit_mul(g, weights, own) : own;
    }
    value index = pixel_index(b, &s->image, s->output.size, at);
    const dim shape[] = {size_along(g, index, 0), 1, 1, size_along(g, pixels, -1)};
    value taps = s->transposed ? emit_reshape(g, pixels, 4, shape) : emit_take(g, pixels, index, 0);
    if (weights)
        taps = emit_mul(g, taps, emit_unsqueeze(g, weights, -1));
    if (s->transposed)
        return add_at_pixels(b, &s->image, 0, index, taps);
    value sums = emit_reduce(g, OP_SUM, taps, (dim[]){1, 2}, weights ? 2 : 0);
    return emit_reshape(g, sums, 2, (dim[]){shape[0], shape[3]});
}

static value spell_whole_mean(graph *g, const operation *what) {
    value x = what->operands[0];
    const uint32_t picture = 1U << IMAGE_HEIGHT | 1U << IMAGE_WIDTH;
    return emit_cast(g, emit_mean_over(g, emit_widen(g, x), picture), x->type.dtype);
}

bool batch_blend(batcher *b, value n, const batched *in, batched *out) {
    graph *g = b->to;
    const dim *attrs = n->is.attrs;
    if (batch_along_first_axis(b, n, in, out, 1))
        return true;
    if (n->is.op == OP_ADAPTIVE_POOL && attrs[POOL_OUTPUT] == 1 && attrs[POOL_OUTPUT + 1] == 1)
        return batch_spelling(b, n, in, out, spell_whole_mean);
    if (batch_is_ragged(b, n->type.shape[IMAGE_CHANNELS]))
        return batch_decline(b, "its channels differ between examples");

    const bool transposed = n->is.op == OP_POOL_TRANSPOSE;
    blend s = {.batcher = b,
               .op = transposed ? linear_pool_opcode((linear_pool)attrs[TRANSPOSE_KIND]) : n->is.op,
               .is = &n->is,
               .transposed = transposed,
               .single = n->type.dtype != RUSH_F64,
               .image = pixels_of(b, transposed ? n->type : in[0].type),
               .output = pixels_of(b, transposed ? in[0].type : n->type)};
    value pixels = emit_widen(g, lay_pixels(b, in[0]));
    find_pixel_coordinates(b, &s.output, s.at);
    pixels = s.op == OP_RESIZE ? resize(&s, pixels) : average_boxes(&s, pixels);
    *out = unlay_pixels(b, n->type, emit_cast(g, pixels, n->type.dtype));
    return true;
}
