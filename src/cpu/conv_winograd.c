/* Runs a convolution by Winograd's method: a product for each of 36 points, with a row for each
 * tile of the result, in place of one for each tap with a row for each pixel. */
#include "cpu/winograd.h"

#include <string.h>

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
    const int64_t channel = panels.first * s->pair;
    const int64_t channels = smaller_of(panels.end * s->pair, s->seen.inputs) - channel;
    winograd_points to = {
        .row_stride = s->pair, .panel_columns = s->pair, .panel_stride = s->rows * s->pair};
    to.data = inputs + (phase * s->panels + panels.first) * to.panel_stride;
    const int64_t next_patch = s->tile_size * s->phases * s->image.layout.strides[3];
    for (int64_t i = 0; i < b->count; i++) {
        const float *pixels[WINOGRAD_POINTS];
        find_patch(s, w, b->positions[i], phase, channel, pixels);
        to.rows = b->tiles[i].rows;
        w->kernels->dense->winograd->input(pixels, channels, next_patch, &to);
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

/* A block at work on a strip of the columns. */
typedef struct block_strip {
    const tile_block *block;
    const float *inputs;
    int64_t column, columns;
    int64_t next_column; /* or -1 if this thread's next strip is another layer's */
    int64_t pauses;      /* at which the products of one piece fetch ahead */
} block_strip;

static lookahead weights_memory(const winograd *s, const worker *w, int64_t channel,
                                int64_t column) {
    piece next = winograd_piece(s, w, channel, s->depth, column);
    if (s->of.packed)
        next.column -= next.column % s->width;
    return piece_memory(&s->of, s->width, &next);
}

static lookahead look_past(const winograd *s, const worker *w, const block_strip *b,
                           int64_t channel) {
    lookahead ahead = {0};
    if (channel + s->depth < s->seen.inputs)
        ahead = weights_memory(s, w, channel + s->depth, b->column);
    else if (b->next_column < 0)
        ahead = next_opening(w);
    else if (!s->keeps_weights)
        ahead = weights_memory(s, w, 0, b->next_column);
    ahead.lines = piece_count(ahead.runs * piece_count(ahead.run_bytes, LINE_BYTES), b->pauses);
    return ahead;
}

static void multiply_piece(const winograd *s, const worker *w, const block_strip *b,
                           int64_t channel) {
    const int64_t channels = smaller_of(s->depth, s->seen.inputs - channel);
    const int64_t panel_stride = s->rows * s->pair;
    const piece now = winograd_piece(s, w, channel, channels, b->column);
    lookahead ahead = look_past(s, w, b, channel);
    multiply_by_piece(s, w, &now,
                      (winograd_products){.starts = b->block->starts,
                                          .counts = b->block->counts,
                                          .channels = channels,
                                          .inputs = b->inputs + channel / s->pair * panel_stride +
                                                    channel % s->pair,
                                          .panel_stride = panel_stride,
                                          .sums = local_floats(w, s->sums_at),
                                          .accumulates = channel > 0,
                                          .ahead = &ahead});
}

static int64_t count_pauses(const winograd *s, const dense_kernels *k, const tile_block *b) {
    int64_t strips = 0;
    for (int point = 0; point < WINOGRAD_POINTS; point++)
        strips += piece_count(b->counts[point], k->tile_rows);
    return strips * piece_count(s->depth, s->pair) * (s->phases == 1 ? 1 : 3);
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
                               .sum_stride = s->strip,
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

/* An item of the work is some strips of a block. */
static item_range item_columns(const winograd *s, int64_t item) {
    const sharing strips = {piece_count(s->of.columns, s->strip), s->column_blocks};
    const item_range own = share_of(strips, item % s->column_blocks);
    return (item_range){own.first * s->strip, smaller_of(own.end * s->strip, s->of.columns)};
}

static void convolve_item(const winograd *s, const worker *w, int64_t item, bool has_block,
                          bool is_last) {
    const int64_t number = item / s->column_blocks;
    block_strip b = {.block = has_block ? (tile_block *)local_floats(w, s->block_at)
                                        : open_block(s, w, number),
                     .inputs = local_floats(w, s->inputs_at)};
    b.pauses = count_pauses(s, w->kernels->dense, b.block);
    if (s->shares_inputs)
        b.inputs = place_to_read(w, &s->inputs) + number * block_input_floats(s);
    for (int64_t phase = 0; !s->shares_inputs && !has_block && phase < s->phases * s->phases;
         phase++)
        transform_inputs(s, w, b.block, phase, (item_range){0, s->panels},
                         local_floats(w, s->inputs_at));
    memset(local_floats(w, s->sums_at + (s->rows - 1) * s->strip), 0,
           (size_t)s->strip * sizeof(float));

    const item_range columns = item_columns(s, item);
    for (b.column = columns.first; b.column < columns.end; b.column += s->strip) {
        b.columns = smaller_of(s->strip, columns.end - b.column);
        b.next_column = b.column + s->strip < s->of.columns ? b.column + s->strip : 0;
        if (is_last && b.column + b.columns == columns.end)
            b.next_column = -1;
        for (int64_t channel = 0; channel < s->seen.inputs; channel += s->depth)
            multiply_piece(s, w, &b, channel);
        store_tiles(s, w, &b);
    }
    if (s->of.finishing.rest)
        finish_lines(s, w, b.block, columns);
}

void winograd_task(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    const item_range items = share_of(s->work, task);
    if (s->keeps_weights && !w->follows)
        keep_weights(s, w);
    for (int64_t item = items.first; item < items.end; item++)
        convolve_item(s, w, item, item % s->column_blocks > 0 && (w->follows || item > items.first),
                      w->ends_share && item + 1 == items.end);
}

lookahead winograd_opening(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    return weights_memory(s, w, 0, item_columns(s, share_of(s->work, task).first).first);
}
