/* 3 x 3 convolution by Winograd's method: a product for each of 36 points, with a row for each tile
 * of the result, in place of nine for each of its 16 pixels.
 *
 * Transformed weights are four times the size of plain ones. So they are never stored, but made in
 * cache, from the same panels that the direct method reads, for each block of tiles. */
#include "cpu/winograd.h"

#include <string.h>

enum { TILE_PIXELS = WINOGRAD_TILE * WINOGRAD_TILE };

typedef struct winograd {
    conv_shape shape;
    view x;
    product of; /* the direct method's right operand, result and finishing */

    int64_t tiles_wide, tiles;
    int64_t tile_blocks, column_blocks;
    int64_t depth, pieces; /* channels in a piece, and pieces in all */
    int64_t width;         /* of a panel */

    /* The transformed image, [piece, point, tile, channel]. Blocks that have the same tiles read
     * it from `shared`; otherwise each makes its own part in local memory. */
    place shared;
    int64_t shared_tasks;

    /* Floats between the points of the transformed image, the weights and the sums. */
    int64_t input_stride, weight_stride, sum_stride;

    /* Floats into local memory, which starts with a piece of zeros. */
    int64_t inputs_at, panel_at, weights_at, sums_at, rest_at;
} winograd;

/* Some tiles, and the panel of the weights that they have come to. */
typedef struct tile_block {
    int64_t first, count;
    const float *inputs; /* of its first number */
    int64_t column, columns;
    int64_t next_column;
} tile_block;

static int64_t first_pixel(const winograd *s, tile_position at) {
    return (at.image * s->shape.y.output + at.y) * s->shape.x.output + at.x;
}

/* Points at a channel of each pixel that a tile reads, or at zeros where that is padding. */
static void find_patch(const winograd *s, const worker *w, tile_position at, int64_t channel,
                       const float **pixels) {
    find_square(w, &s->x, patch_of(&s->shape, at), WINOGRAD_PATCH, channel, pixels);
}

static int64_t piece_channels(const winograd *s, int64_t channel) {
    return smaller_of(s->depth, s->shape.inputs - channel);
}

/* Transforms one piece of a tile's channels. `inputs` is the tile's place in the first piece. */
static void transform_input(const winograd *s, const worker *w, int64_t number, int64_t index,
                            float *inputs) {
    const float *pixels[WINOGRAD_POINTS];
    find_patch(s, w, find_tile(&s->shape, number), index * s->depth, pixels);
    const dense_kernels *k = w->kernels->dense;
    k->winograd_input(pixels, piece_channels(s, index * s->depth),
                      (winograd_points){inputs + index * WINOGRAD_POINTS * s->input_stride,
                                        s->input_stride, k->tile_columns});
}

static void shared_input_task(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    memset(w->local, 0, (size_t)s->depth * sizeof(float));
    const int64_t items = s->tiles * s->pieces;
    const int64_t end = share_start(items, s->shared_tasks, task + 1);
    for (int64_t item = share_start(items, s->shared_tasks, task); item < end; item++)
        transform_input(s, w, item % s->tiles, item / s->tiles,
                        place_to_write(w, &s->shared) + item % s->tiles * s->depth);
}

static piece weights_piece(const winograd *s, const worker *w, int64_t channel, int64_t column) {
    return (piece){.matrix = place_to_read(w, &s->of.b),
                   .first = channel * WINOGRAD_TAPS,
                   .depth = piece_channels(s, channel) * WINOGRAD_TAPS,
                   .column = column,
                   .columns = smaller_of(s->width, s->of.columns - column)};
}

static const float *weights_panel(const winograd *s, const worker *w, const piece *p) {
    if (s->of.packed)
        return packed_piece(&s->of, s->width, p);
    float *panel = (float *)w->local + s->panel_at;
    pack_piece(w->kernels->dense, &s->of, s->width, p, panel);
    return panel;
}

/* Adds one piece of the channels to the sums of every point. */
static void multiply_piece(const winograd *s, const worker *w, const tile_block *b,
                           int64_t channel) {
    const dense_kernels *k = w->kernels->dense;
    const piece now = weights_piece(s, w, channel, b->column);
    const float *panel = weights_panel(s, w, &now);
    const bool last = channel + s->depth >= s->shape.inputs;
    const piece next =
        weights_piece(s, w, last ? 0 : channel + s->depth, last ? b->next_column : b->column);
    lookahead ahead = piece_memory(&s->of, s->width, &next);

    float *weights = (float *)w->local + s->weights_at;
    block_product call = {.rows = b->count,
                          .columns = round_up(b->columns, k->lanes),
                          .depth = piece_channels(s, channel),
                          .a = b->inputs + channel / s->depth * WINOGRAD_POINTS * s->input_stride,
                          .a_stride = s->depth,
                          .b_stride = s->width,
                          .c = (float *)w->local + s->sums_at,
                          .c_stride = s->width,
                          .accumulates = channel > 0,
                          .ahead = &ahead};
    pace_lookahead(&ahead, WINOGRAD_POINTS * tile_count(k, call.rows, call.columns), call.depth);
    for (int row = 0; row < WINOGRAD_PATCH; row++) {
        k->winograd_weights(panel, call.depth, s->width, row, weights, s->weight_stride);
        for (int point = 0; point < WINOGRAD_PATCH; point++) {
            call.b = weights + point * s->weight_stride;
            k->multiply(&call);
            call.a += s->input_stride;
            call.c += s->sum_stride;
        }
    }
}

/* The transforms would spread an infinity over a whole tile, and make NaN of it. So a tile that is
 * not finite is computed again, directly. */
static void convolve_directly(const winograd *s, const worker *w, tile_position at, int64_t column,
                              const winograd_tile *t, const finish *terms) {
    enum { CHANNELS = 16 };
    static const nest tile_pixels = {{1, WINOGRAD_TILE, WINOGRAD_TILE},
                                     {0, WINOGRAD_PATCH * CHANNELS, CHANNELS}};
    static const nest window = {{CHANNELS, 3, 3}, {1, WINOGRAD_PATCH * CHANNELS, CHANNELS}};
    const dense_kernels *k = w->kernels->dense;
    float patch[WINOGRAD_POINTS * CHANNELS];
    int64_t row_offsets[TILE_PIXELS];
    int64_t depth_offsets[WINOGRAD_TAPS * CHANNELS];
    nest_offsets(&tile_pixels, 0, TILE_PIXELS, row_offsets);
    nest_offsets(&window, 0, WINOGRAD_TAPS * CHANNELS, depth_offsets);
    block_product call = {.rows = TILE_PIXELS,
                          .columns = t->columns,
                          .a = patch,
                          .row_offsets = row_offsets,
                          .depth_offsets = depth_offsets,
                          .b_stride = s->width,
                          .c = (float *)w->local + s->weights_at,
                          .c_stride = s->width};

    for (int64_t channel = 0; channel < s->shape.inputs; channel += CHANNELS) {
        const int64_t channels = smaller_of(CHANNELS, s->shape.inputs - channel);
        const float *pixels[WINOGRAD_POINTS];
        find_patch(s, w, at, channel, pixels);
        for (int i = 0; i < WINOGRAD_POINTS; i++)
            memcpy(patch + i * CHANNELS, pixels[i], (size_t)channels * sizeof(float));
        piece part = weights_piece(s, w, channel, column);
        call.depth = part.depth = channels * WINOGRAD_TAPS;
        call.b = weights_panel(s, w, &part);
        call.accumulates = channel > 0;
        k->multiply(&call);
    }
    finish line_terms = *terms;
    for (int64_t y = 0; y < t->height; y++) {
        float *line = t->y + y * t->line * t->stride;
        for (int64_t x = 0; x < t->width; x++)
            memcpy(line + x * t->stride, call.c + (y * WINOGRAD_TILE + x) * s->width,
                   (size_t)t->columns * sizeof(float));
        if (terms->residual)
            line_terms.residual = terms->residual + y * t->line * terms->residual_stride;
        k->finish(&line_terms, line, t->stride, t->width, t->columns);
    }
}

static void store_tiles(const winograd *s, const worker *w, const tile_block *b) {
    const float *sums = (const float *)w->local + s->sums_at;
    for (int64_t i = 0; i < b->count; i++) {
        const tile_position at = find_tile(&s->shape, b->first + i);
        const int64_t pixel = first_pixel(s, at);
        const finish terms = finishing_terms(&s->of.finishing, w, pixel, b->column);
        const winograd_tile t = {.y = place_to_write(w, &s->of.c) + pixel * s->of.c_stride +
                                      b->column,
                                 .stride = s->of.c_stride,
                                 .line = s->shape.x.output,
                                 .height = smaller_of(WINOGRAD_TILE, s->shape.y.output - at.y),
                                 .width = smaller_of(WINOGRAD_TILE, s->shape.x.output - at.x),
                                 .columns = b->columns};
        if (!w->kernels->dense->winograd_output(&t, sums + i * s->width, s->sum_stride, &terms))
            convolve_directly(s, w, at, b->column, &t, &terms);
    }
}

/* Runs the epilogue on each line of pixels that the block's tiles hold. */
static void finish_lines(const winograd *s, const worker *w, const tile_block *b, int64_t column,
                         int64_t columns) {
    for (int64_t number = b->first; number < b->first + b->count;) {
        const tile_position at = find_tile(&s->shape, number);
        const int64_t tiles =
            smaller_of(b->first + b->count - number, s->tiles_wide - number % s->tiles_wide);
        const int64_t pixels = smaller_of(tiles * WINOGRAD_TILE, s->shape.x.output - at.x);
        for (int64_t y = 0; y < smaller_of(WINOGRAD_TILE, s->shape.y.output - at.y); y++) {
            int64_t pixel = first_pixel(s, at) + y * s->shape.x.output;
            finishing_rest(&s->of.finishing, w, (float *)w->local + s->rest_at,
                           place_to_write(w, &s->of.c) + pixel * s->of.c_stride + column,
                           s->of.c_stride, pixel, pixels, column, columns);
        }
        number += tiles;
    }
}

static void winograd_task(const void *params, int64_t task, const worker *w) {
    const winograd *s = params;
    const int64_t part = task % s->tile_blocks;
    tile_block b = {.first = share_start(s->tiles, s->tile_blocks, part)};
    b.count = share_start(s->tiles, s->tile_blocks, part + 1) - b.first;
    memset(w->local, 0, (size_t)s->depth * sizeof(float));
    if (s->shared.in_buffer) {
        b.inputs = place_to_read(w, &s->shared) + b.first * s->depth;
    } else {
        float *inputs = (float *)w->local + s->inputs_at;
        for (int64_t i = 0; i < b.count; i++)
            for (int64_t index = 0; index < s->pieces; index++)
                transform_input(s, w, b.first + i, index, inputs + i * s->depth);
        b.inputs = inputs;
    }

    const int64_t panels = piece_count(s->of.columns, s->width);
    const int64_t first = share_start(panels, s->column_blocks, task / s->tile_blocks) * s->width;
    const int64_t end = smaller_of(
        s->of.columns, share_start(panels, s->column_blocks, task / s->tile_blocks + 1) * s->width);
    for (b.column = first; b.column < end; b.column += s->width) {
        b.columns = smaller_of(s->width, end - b.column);
        b.next_column = b.column + s->width < s->of.columns ? b.column + s->width : 0;
        for (int64_t channel = 0; channel < s->shape.inputs; channel += s->depth)
            multiply_piece(s, w, &b, channel);
        store_tiles(s, w, &b);
    }
    if (s->of.finishing.rest)
        finish_lines(s, w, &b, first, end - first);
}

static double winograd_cycles(const dense_kernels *k, const conv_shape *s) {
    const double tiles = (double)count_tiles(s);
    const double blocks = (double)piece_count(count_tiles(s), k->winograd_tiles);
    const double input_vectors = (double)piece_count(s->inputs, k->lanes);
    const double output_vectors = (double)piece_count(s->outputs, k->lanes);
    return output_vectors * ((double)(s->inputs + 8) * tiles * WINOGRAD_POINTS / 2 +
                             (double)s->inputs * blocks * (double)k->winograd_weight_cycles) +
           (input_vectors + output_vectors) * tiles * TILE_CYCLES;
}

bool winograd_pays(const dense_kernels *k, const conv_shape *s) {
    if (!suits_winograd(s))
        return false;
    const double direct_cycles = (double)(s->images * s->y.output * s->x.output) *
                                 (double)(s->inputs * piece_count(s->outputs, k->lanes)) *
                                 WINOGRAD_TAPS / 2;
    return winograd_cycles(k, s) < 0.9 * direct_cycles;
}

static void choose_blocks(planning *p, winograd *s) {
    const dense_kernels *k = p->kernels->dense;
    const int64_t panels = piece_count(s->of.columns, s->width);
    const int64_t threads = smaller_of(
        p->threads,
        plan_task_count(p, s->tiles * panels, winograd_cycles(k, &s->shape) / (s->tiles * panels)));
    s->tile_blocks = piece_count(s->tiles, k->winograd_tiles);
    s->column_blocks = 1;
    if (s->tile_blocks >= threads) {
        s->tile_blocks = smaller_of(s->tiles, round_up(s->tile_blocks, threads));
        return;
    }
    s->column_blocks = smaller_of(panels, piece_count(8 * threads, s->tile_blocks));
    s->tile_blocks = larger_of(s->tile_blocks,
                               smaller_of(piece_count(threads, panels), s->tiles / k->tile_rows));
}

void plan_winograd(planning *p, const conv_shape *shape, const product *direct) {
    const dense_kernels *k = p->kernels->dense;
    winograd s = {.shape = *shape,
                  .x = plan_adjacent_channels(p, &p->step->operands[0]),
                  .of = *direct,
                  .tiles_wide = piece_count(shape->x.output, WINOGRAD_TILE),
                  .tiles = count_tiles(shape),
                  .width = panel_width(k, shape->outputs)};
    s.depth = round_up(piece_count(shape->inputs, piece_count(shape->inputs, k->winograd_depth)),
                       LINE_FLOATS);
    s.pieces = piece_count(shape->inputs, s.depth);
    choose_blocks(p, &s);

    const bool shares = s.column_blocks > 1;
    const int64_t block_tiles = piece_count(s.tiles, s.tile_blocks);
    s.input_stride = odd_lines((shares ? s.tiles : block_tiles) * s.depth);
    s.weight_stride = odd_lines(s.depth * s.width);
    s.sum_stride = odd_lines(block_tiles * s.width);
    const int64_t input_floats = s.pieces * WINOGRAD_POINTS * s.input_stride;
    s.inputs_at = s.depth;
    s.panel_at = s.inputs_at + (shares ? 0 : input_floats);
    s.weights_at = s.panel_at + (direct->packed ? 0 : WINOGRAD_TAPS * s.depth * s.width);
    s.sums_at = s.weights_at + WINOGRAD_PATCH * s.weight_stride;
    s.rest_at = s.sums_at + WINOGRAD_POINTS * s.sum_stride;

    if (shares) {
        const view shared = plan_scratch(p, RUSH_F32, 1, &input_floats, NULL);
        s.shared = place_of(&shared);
        s.shared_tasks = plan_task_count(p, s.tiles * s.pieces,
                                         (double)piece_count(s.depth, k->lanes) * TILE_CYCLES);
        plan_phase(p, shared_input_task, &s, sizeof s, s.shared_tasks,
                   (size_t)s.depth * sizeof(float));
    }
    plan_phase(p, winograd_task, &s, sizeof s, s.tile_blocks * s.column_blocks,
               (size_t)s.rest_at * sizeof(float) + finishing_local_bytes(&s.of.finishing));
}
