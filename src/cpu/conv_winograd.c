/* Runs a convolution by Winograd's method: a product for each of 36 points, with a row for each
 * tile of the result, in place of one for each tap with a row for each pixel.
 *
 * Transformed weights are several times the size of plain ones. So they never outlast a call, but
 * are made in cache, from the same panels that the direct method reads. */
#include "cpu/winograd.h"

#include <string.h>

static float *local_floats(const worker *w, int64_t at) {
    return (float *)w->local + at;
}

/* Points at a channel of the pixels of one phase of a tile's patch, or at zeros for padding. */
static void find_patch(const winograd *s, const worker *w, tile_position at, int64_t phase,
                       int64_t channel, const float **pixels) {
    const int64_t *strides = s->image.layout.strides;
    const float *image = (const float *)view_data(w, &s->image) + at.image * strides[0] + channel;
    const int64_t gap = s->phases;
    const int64_t left = conv_source(&s->seen.x, at.x, phase & 1);
    int64_t y = conv_source(&s->seen.y, at.y, phase >> 1);
    for (int i = 0; i < WINOGRAD_PATCH; i++, y += gap) {
        const uint64_t width = y >= 0 && y < s->seen.y.input ? (uint64_t)s->seen.x.input : 0;
        for (int64_t j = 0, x = left; j < WINOGRAD_PATCH; j++, x += gap)
            *pixels++ = (uint64_t)x < width ? image + y * strides[2] + x * strides[3] : w->local;
    }
}

/* Transforms some panels of one phase of a block's image, into the block's `inputs`. */
static void transform_inputs(const winograd *s, const worker *w, const tile_block *b, int64_t phase,
                             item_range panels, float *inputs) {
    const int64_t channel = panels.first * LINE_FLOATS;
    const int64_t channels = smaller_of(panels.end * LINE_FLOATS, s->seen.inputs) - channel;
    winograd_points to = {.panel_columns = LINE_FLOATS, .panel_stride = s->rows * LINE_FLOATS};
    to.data = inputs + (phase * s->panels + panels.first) * to.panel_stride;
    for (int64_t i = 0; i < b->count; i++) {
        const float *pixels[WINOGRAD_POINTS];
        find_patch(s, w, b->positions[i], phase, channel, pixels);
        to.lines = b->tiles[i].rows;
        w->kernels->dense->winograd->input(pixels, channels, &to);
    }
}

static const tile_block *open_block(const winograd *s, const worker *w, int64_t number) {
    tile_block *b = (tile_block *)local_floats(w, s->block_at);
    memset(w->local, 0, (size_t)s->block_at * sizeof(float));
    describe_block(s, number, b);
    return b;
}

void winograd_inputs_task(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    const int64_t phases = s->phases * s->phases;
    const item_range items = share_of(s->transforms, task);
    for (int64_t part = items.first / s->panels; part * s->panels < items.end; part++) {
        const item_range panels = {larger_of(items.first - part * s->panels, 0),
                                   smaller_of(items.end - part * s->panels, s->panels)};
        transform_inputs(s, w, open_block(s, w, part / phases), part % phases, panels,
                         place_to_write(w, &s->inputs) + part / phases * block_input_floats(s));
    }
}

piece winograd_piece(const winograd *s, const worker *w, int64_t channel, int64_t channels,
                     int64_t column) {
    const int64_t window = s->shape.y.window * s->shape.x.window;
    return (piece){.matrix = place_to_read(w, &s->of.b),
                   .first = channel * window,
                   .depth = smaller_of(channels, s->shape.inputs - channel) * window,
                   .column = column,
                   .columns =
                       smaller_of(w->kernels->dense->winograd->columns, s->of.columns - column)};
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

/* Makes one row of points, and fills their depth with zeros to a whole unit. */
static void transform_weights(const winograd_kernels *k, const winograd_windows *from, int64_t row,
                              float *points) {
    const int64_t channel_floats = WINOGRAD_PATCH * k->columns;
    const int64_t missing = -from->channels & (WINOGRAD_DEPTH_UNIT - 1);
    k->weights(from, row, points);
    if (missing > 0)
        memset(points + from->channels * channel_floats, 0,
               (size_t)(missing * channel_floats) * sizeof(float));
}

/* Gives each phase of the windows a channel of its own, as the folded image does. */
static const float *fold_weights(const winograd *s, const worker *w, const float *panel,
                                 int64_t columns) {
    const dense_kernels *k = w->kernels->dense;
    const int64_t width = k->winograd->columns;
    const int64_t stride = s->shape.y.stride;
    const int64_t side = s->shape.y.window;
    float *folded = local_floats(w, s->weights_at);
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

void winograd_weights_task(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    const winograd_kernels *k = w->kernels->dense->winograd;
    const piece all = winograd_piece(s, w, 0, s->shape.inputs, task * k->columns);
    const float *panel = winograd_panel(s, w, &all);
    if (s->folds)
        panel = fold_weights(s, w, panel, all.columns);
    float *points = place_to_write(w, &s->weights) + task * column_weight_floats(s);
    for (int64_t phase = 0; phase < s->phases * s->phases; phase++) {
        const winograd_windows from = phase_windows(s, panel, s->folds ? k->columns : s->width,
                                                    phase, s->seen.inputs, all.columns);
        for (int64_t row = 0; row < WINOGRAD_PATCH; row++) {
            transform_weights(k, &from, row, points);
            points += s->row_floats;
        }
    }
}

/* A block at work on a strip of the columns. */
typedef struct block_strip {
    const tile_block *block;
    const float *inputs;
    int64_t column, columns, next_column;
    int64_t pauses; /* at which the products of one piece fetch ahead */
} block_strip;

/* Adds one phase of a piece of the channels to the sums of the points that it reaches. */
static void multiply_phase(const winograd *s, const worker *w, const block_strip *b,
                           const winograd_windows *from, int64_t phase, winograd_products *call) {
    const winograd_kernels *k = w->kernels->dense->winograd;
    const int64_t rows = WINOGRAD_PATCH - (from->taps_down < s->taps);
    float *made = local_floats(w, s->weights_at);
    call->points = WINOGRAD_PATCH - (from->taps_across < s->taps);
    call->point_stride = from->taps_across > 1 ? k->columns : 0;
    call->weights = NULL;
    for (int64_t row = 0; row < rows; row++) {
        call->starts = b->block->starts + row * WINOGRAD_PATCH;
        call->counts = b->block->counts + row * WINOGRAD_PATCH;
        if (call->counts[1] == 0)
            continue;
        if (s->weights.in_buffer) {
            call->weights = place_to_read(w, &s->weights) +
                            b->column / k->columns * column_weight_floats(s) +
                            (phase * WINOGRAD_PATCH + row) * s->row_floats;
        } else if (from->taps_down > 1 || !call->weights) {
            transform_weights(k, from, row, made);
            call->weights = made;
        }
        k->multiply(call);
    }
}

static lookahead look_past(const winograd *s, const worker *w, const block_strip *b,
                           int64_t channel) {
    const bool last = channel + s->depth >= s->shape.inputs;
    piece next = winograd_piece(s, w, last ? 0 : channel + s->depth, s->depth,
                                last ? b->next_column : b->column);
    if (s->of.packed)
        next.column -= next.column % s->width;
    lookahead ahead = piece_memory(&s->of, s->width, &next);
    ahead.lines = piece_count(ahead.runs * piece_count(ahead.run_bytes, LINE_BYTES), b->pauses);
    return ahead;
}

static void multiply_piece(const winograd *s, const worker *w, const block_strip *b,
                           int64_t channel) {
    const int64_t channels = smaller_of(s->depth, s->seen.inputs - channel);
    const float *panel = w->local; /* not read if the weights are kept */
    lookahead ahead = {0};
    if (!s->weights.in_buffer) {
        const piece now = winograd_piece(s, w, channel, channels, b->column);
        panel = winograd_panel(s, w, &now);
        ahead = look_past(s, w, b, channel);
    }
    winograd_products call = {.channels = round_up(channels, WINOGRAD_DEPTH_UNIT),
                              .panel_stride = s->rows * LINE_FLOATS,
                              .sums = local_floats(w, s->sums_at),
                              .ahead = &ahead};
    for (int64_t phase = 0; phase < s->phases * s->phases; phase++) {
        const winograd_windows from =
            phase_windows(s, panel, s->width, phase, channels, b->columns);
        call.inputs = b->inputs + (phase * s->panels + channel / LINE_FLOATS) * call.panel_stride;
        call.accumulates = channel > 0 || phase > 0;
        multiply_phase(s, w, b, &from, phase, &call);
    }
}

static int64_t count_pauses(const winograd *s, const winograd_kernels *k, const tile_block *b) {
    int64_t strips = 0;
    for (int point = 0; point < WINOGRAD_POINTS; point++)
        strips += piece_count(b->counts[point], k->strip_rows);
    return strips * (s->depth / LINE_FLOATS) * (s->phases == 1 ? 1 : 3);
}

/* The transforms would spread an infinity over a whole tile, and make NaN of it. So a tile that is
 * not finite is computed again, directly. */
static void store_tiles(const winograd *s, const worker *w, const block_strip *b) {
    const winograd_result r = {.y = place_to_write(w, &s->of.c) + b->column,
                               .stride = s->of.c_stride,
                               .columns = b->columns,
                               .line = s->shape.x.output,
                               .tile_size = s->tile_size,
                               .sums = local_floats(w, s->sums_at),
                               .finish = finishing_terms(&s->of.finishing, w, 0, b->column)};
    for (int64_t i = 0; i < b->block->count; i++)
        if (!w->kernels->dense->winograd->output(&r, &b->block->tiles[i]))
            convolve_directly(s, w, &r, &b->block->tiles[i], b->block->positions[i], b->column);
}

/* Runs the epilogue on each line of pixels that the block's tiles hold. */
static void finish_lines(const winograd *s, const worker *w, const tile_block *b,
                         item_range columns) {
    for (int64_t i = 0; i < b->count;) {
        const winograd_tile *first = &b->tiles[i];
        int64_t pixels = 0;
        do {
            pixels += b->tiles[i].end_x - b->tiles[i].first_x;
            i++;
        } while (i < b->count && b->positions[i].x > b->positions[i - 1].x);
        for (int64_t y = 0; y < first->end_y - first->first_y; y++) {
            const int64_t pixel = first->pixel + y * s->shape.x.output;
            finishing_rest(&s->of.finishing, w, local_floats(w, s->rest_at),
                           place_to_write(w, &s->of.c) + pixel * s->of.c_stride + columns.first,
                           s->of.c_stride, pixel, pixels, columns.first,
                           columns.end - columns.first);
        }
    }
}

void winograd_task(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    const winograd_kernels *k = w->kernels->dense->winograd;
    const int64_t number = task % s->blocks.tasks;
    block_strip b = {.block = open_block(s, w, number), .inputs = local_floats(w, s->inputs_at)};
    b.pauses = count_pauses(s, k, b.block);
    if (s->inputs.in_buffer)
        b.inputs = place_to_read(w, &s->inputs) + number * block_input_floats(s);
    for (int64_t phase = 0; !s->inputs.in_buffer && phase < s->phases * s->phases; phase++)
        transform_inputs(s, w, b.block, phase, (item_range){0, s->panels},
                         local_floats(w, s->inputs_at));
    memset(local_floats(w, s->sums_at + (s->rows - 1) * k->columns), 0,
           (size_t)k->columns * sizeof(float));

    const sharing strips = {piece_count(s->of.columns, k->columns), s->column_blocks};
    item_range columns = share_of(strips, task / s->blocks.tasks);
    columns.first *= k->columns;
    columns.end = smaller_of(columns.end * k->columns, s->of.columns);
    for (b.column = columns.first; b.column < columns.end; b.column += k->columns) {
        b.columns = smaller_of(k->columns, columns.end - b.column);
        b.next_column = b.column + k->columns < s->of.columns ? b.column + k->columns : 0;
        for (int64_t channel = 0; channel < s->seen.inputs; channel += s->depth)
            multiply_piece(s, w, &b, channel);
        store_tiles(s, w, &b);
    }
    if (s->of.finishing.rest)
        finish_lines(s, w, b.block, columns);
}
