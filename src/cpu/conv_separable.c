/* Runs a depthwise convolution and its neighbours a band of rows at a time, so that the wide images
 * between them never leave a core's cache. */
#include "cpu/separable.h"

typedef struct band {
    int64_t image;
    item_range rows, channels;
    bool is_cold;   /* the first that this thread has of its slice, whose weights are yet to come */
    bool continues; /* the ring holds the rows of the band above */
} band;

static band find_band(const separable *s, int64_t item, bool follows) {
    const int64_t each = s->shape.images * s->bands.tasks;
    const int64_t channel = item / each * s->slice;
    return (band){.image = item % each / s->bands.tasks,
                  .rows = share_of(s->bands, item % s->bands.tasks),
                  .channels = {channel, smaller_of(channel + s->slice, s->shape.groups)},
                  .is_cold = !follows || item % each == 0,
                  .continues = follows && item % s->bands.tasks > 0};
}

/* The piece from that row and column, or the first of the next columns if it has no rows. */
static piece piece_of(const side_product *side, const worker *w, int64_t first, int64_t column,
                      int64_t end) {
    if (first >= side->of.depth) {
        first = 0;
        column += side->piece_columns;
    }
    return (piece){.matrix = place_to_read(w, &side->of.b),
                   .first = first,
                   .depth = smaller_of(side->piece_depth, side->of.depth - first),
                   .column = column,
                   .columns = smaller_of(side->piece_columns, end - column)};
}

static lookahead first_memory(const side_product *side, const worker *w, item_range columns) {
    const piece first = piece_of(side, w, 0, columns.first, columns.end);
    return piece_memory(&side->of, side->width, &first);
}

/* Some rows and columns of a side's result. */
typedef struct side_block {
    block_product call; /* with its rows, its left operand and its result */
    int64_t row;
    item_range columns;
    bool is_cold;
    lookahead after; /* what to fetch during the last piece */
} side_block;

static const float *piece_panels(const side_product *side, const worker *w, const side_block *b,
                                 const piece *p) {
    if (side->of.packed)
        return packed_piece(&side->of, side->width, p);
    float *panels = local_floats(w, side->panels_at) +
                    (p->column - b->columns.first) * side->of.depth + p->first * side->width;
    if (b->is_cold)
        pack_piece(w->kernels->dense, &side->of, side->width, p, panels);
    return panels;
}

static void multiply_side(const separable *s, const side_product *side, const worker *w,
                          const side_block *b) {
    const dense_kernels *k = w->kernels->dense;
    const product *of = &side->of;
    for (piece p = piece_of(side, w, 0, b->columns.first, b->columns.end); p.columns > 0;) {
        const piece next = piece_of(side, w, p.first + p.depth, p.column, b->columns.end);
        lookahead ahead = next.columns <= 0 ? b->after
                          : b->is_cold      ? piece_memory(of, side->width, &next)
                                            : (lookahead){0};
        if (ahead.runs > 0)
            pace_tiles(k, &ahead, tile_count(k, b->call.rows, p.columns), p.depth);
        const finish terms = finishing_terms(&of->finishing, w, b->row, p.column);
        block_product call = b->call;
        if (call.row_offsets)
            call.depth_offsets += p.first;
        else
            call.a += p.first;
        call.columns = p.columns;
        call.depth = p.depth;
        call.b = piece_panels(side, w, b, &p);
        call.b_stride = side->width;
        call.panel_stride = of->depth * side->width;
        call.c += p.column - b->columns.first;
        call.accumulates = p.first > 0;
        call.finish = of->finishing.in_registers && next.first == 0 ? &terms : NULL;
        call.ahead = &ahead;
        k->multiply(&call);
        p = next;
    }
    if (b->call.rows > 0)
        finishing_rest(&of->finishing, w, local_floats(w, s->rest_at), b->call.c, b->call.c_stride,
                       b->row, b->call.rows, b->columns.first, b->columns.end - b->columns.first);
}

static float *ring_row(const separable *s, const worker *w, int64_t y) {
    return local_floats(w, s->ring_at + y % s->ring_rows * s->shape.x.input * s->pixel_stride);
}

/* The rows of the front that the band reads and the ring lacks. */
static item_range rows_wanted(const conv_axis *a, const band *b) {
    int64_t first = larger_of(conv_source(a, b->rows.first, 0), 0);
    if (b->continues)
        first = larger_of(first, conv_source(a, b->rows.first - 1, a->window - 1) + 1);
    return (item_range){first,
                        smaller_of(conv_source(a, b->rows.end - 1, a->window - 1) + 1, a->input)};
}

/* Which band makes a row that two read depends on timing, and must not change its bits. Also brings
 * in the weights, if the band is cold, even with no row to make. */
static void make_front(const separable *s, const worker *w, const band *b, lookahead after) {
    const product *of = &s->front.of;
    const int64_t width = s->shape.x.input;
    int64_t *row_offsets = (int64_t *)local_floats(w, s->rows_at);
    int64_t *depth_offsets = (int64_t *)local_floats(w, s->depths_at);
    if (of->gathered && b->is_cold)
        nest_offsets(&of->window, 0, of->depth, depth_offsets);
    const item_range rows = rows_wanted(&s->shape.y, b);
    bool is_cold = b->is_cold;
    for (int64_t y = rows.first; y < rows.end || is_cold; is_cold = false) {
        const int64_t end = larger_of(y, smaller_of(rows.end, round_up(y + 1, s->ring_rows)));
        side_block block = {.call = {.rows = (end - y) * width,
                                     .a = place_to_read(w, &of->a),
                                     .a_stride = of->a_stride,
                                     .c = ring_row(s, w, y),
                                     .c_stride = s->pixel_stride,
                                     .sums_in_order = true},
                            .row = end > y ? (b->image * s->shape.y.input + y) * width : 0,
                            .columns = b->channels,
                            .is_cold = is_cold,
                            .after = end >= rows.end ? after : (lookahead){0}};
        if (of->gathered) {
            nest_offsets(&of->pixels, block.row, block.call.rows, row_offsets);
            block.call.row_offsets = row_offsets;
            block.call.depth_offsets = depth_offsets;
        } else {
            block.call.a += block.row * of->a_stride;
        }
        multiply_side(s, &s->front, w, &block);
        y = end;
    }
}

/* The slice's weights, with each tap's channels side by side. */
static void supply_taps(const separable *s, const worker *w, const band *b, depthwise_row *call) {
    const dense_kernels *k = w->kernels->dense;
    call->weights = place_to_read(w, &s->weights) + b->channels.first * s->channel_stride;
    call->tap_stride = s->tap_stride;
    if (s->channel_stride != 1) {
        const strided_matrix taps = {call->weights, s->shape.y.window * s->shape.x.window,
                                     call->channels, s->tap_stride, s->channel_stride};
        call->weights = local_floats(w, s->taps_at);
        call->tap_stride = s->pixel_stride;
        if (b->is_cold)
            k->pack(&taps, local_floats(w, s->taps_at), s->pixel_stride, k->tile_columns);
    }
    call->tap_row_stride = s->shape.x.window * call->tap_stride;
}

/* Points the call at the rows of its image from `y`. */
static void supply_rows(const separable *s, const worker *w, const band *b, int64_t y,
                        depthwise_row *call) {
    const int64_t gap = s->shape.y.dilation;
    if (is_present(&s->front)) {
        const int64_t row_floats = s->shape.x.input * s->pixel_stride;
        call->x = ring_row(s, w, y);
        call->x_row_stride = row_floats * gap;
        call->x_pixel_stride = s->pixel_stride;
        call->ring_floats = s->ring_rows * row_floats;
        call->ring_turn = piece_count(s->ring_rows - y % s->ring_rows, gap);
        return;
    }
    const int64_t *strides = s->x.layout.strides;
    call->x = view_element(w, &s->x, b->image * strides[0] + y * strides[2]);
    call->x_row_stride = strides[2] * gap;
    call->x_pixel_stride = strides[3];
}

static void convolve_band(const separable *s, const worker *w, const band *b) {
    const conv_axis *across = &s->shape.x;
    const int64_t pixel = (b->image * s->shape.y.output + b->rows.first) * across->output;
    const bool stays = is_present(&s->back);
    const int64_t stride = stays ? s->pixel_stride : s->shape.groups;
    float *y = stays ? local_floats(w, s->band_at)
                     : place_to_write(w, &s->y) + pixel * stride + b->channels.first;
    depthwise_row any = {.channels = b->channels.end - b->channels.first,
                         .x_width = across->input,
                         .window_width = across->window,
                         .stride = across->stride,
                         .dilation = across->dilation,
                         .before = across->before,
                         .y_pixel_stride = stride,
                         .y_width = across->output};
    supply_taps(s, w, b, &any);
    for (int64_t row = b->rows.first, done = 0; row < b->rows.end; row++, done += across->output) {
        const item_range taps = conv_taps_inside(&s->shape.y, row);
        const finish terms = finishing_terms(&s->finishing, w, pixel + done, b->channels.first);
        depthwise_row call = any;
        call.y = y + done * stride;
        call.finish = &terms;
        if (taps.first < taps.end) {
            call.window_rows = taps.end - taps.first;
            call.weights += taps.first * call.tap_row_stride;
            supply_rows(s, w, b, conv_source(&s->shape.y, row, taps.first), &call);
        }
        w->kernels->dense->depthwise(&call);
    }
    finishing_rest(&s->finishing, w, local_floats(w, s->rest_at), y, stride, pixel,
                   (b->rows.end - b->rows.first) * across->output, b->channels.first, any.channels);
}

static void make_back(const separable *s, const worker *w, const band *b, lookahead after) {
    const product *of = &s->back.of;
    const int64_t width = s->shape.x.output;
    const int64_t row = (b->image * s->shape.y.output + b->rows.first) * width;
    const side_block block = {.call = {.rows = (b->rows.end - b->rows.first) * width,
                                       .a = local_floats(w, s->band_at),
                                       .a_stride = s->pixel_stride,
                                       .c = place_to_write(w, &of->c) + row * of->c_stride,
                                       .c_stride = of->c_stride,
                                       .fetches_result = true},
                              .row = row,
                              .columns = {0, of->columns},
                              .is_cold = b->is_cold,
                              .after = after};
    multiply_side(s, &s->back, w, &block);
}

static lookahead item_opening(const separable *s, const worker *w, int64_t item) {
    if (is_present(&s->front))
        return first_memory(&s->front, w, find_band(s, item, false).channels);
    return first_memory(&s->back, w, (item_range){0, s->back.of.columns});
}

lookahead separable_opening(const void *params, int64_t task, const worker *w) {
    const separable *s = params;
    return item_opening(s, w, share_of(s->work, task).first);
}

void separable_task(const void *params, int64_t task, const worker *w) {
    const separable *s = params;
    const item_range items = share_of(s->work, task);
    for (int64_t item = items.first; item < items.end; item++) {
        const band b = find_band(s, item, w->follows || item > items.first);
        lookahead after = {0};
        if (w->ends_share && item + 1 == items.end)
            after = next_opening(w);
        else if (find_band(s, item + 1, true).is_cold)
            after = item_opening(s, w, item + 1);

        lookahead between = is_present(&s->back) ? (lookahead){0} : after;
        if (is_present(&s->back) && b.is_cold)
            between = first_memory(&s->back, w, (item_range){0, s->back.of.columns});
        if (is_present(&s->front))
            make_front(s, w, &b, between);
        convolve_band(s, w, &b);
        if (is_present(&s->back))
            make_back(s, w, &b, after);
    }
}
