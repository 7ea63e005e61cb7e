/* The gradient of 3 x 3 weights by the transpose of Winograd's method: for each of 36 points, a
 * product of the transformed image and the transformed dy, whose depth runs over the tiles.
 *
 * The tiles are taken in rounds, few enough to stay in the last cache. In each, all threads first
 * transform them, and then each block of the weights adds their share to its sums. */
#include "cpu/weight_grad.h"
#include "cpu/winograd.h"

#include <string.h>

enum { ROUND_TILES = 128, BLOCK_OUTPUTS = 32 };

/* To turn a vector of each point's sums into windows. */
enum { WINDOW_CYCLES = 100 };

typedef struct winograd_round {
    weight_grad of;
    item_range tiles;
    bool is_first, is_last;

    /* [panel, point, tile, channel]: the image's panels, and then dy's. A block has one of the
     * former. */
    place points;
    int64_t point_stride, input_panels;
    sharing transforms;

    int64_t block_outputs;
    int64_t sum_stride, window_stride; /* between points, and between taps */
    int64_t block_floats;              /* of a block's windows */
    place windows; /* of every block, if there are several rounds; or else they are local */
} winograd_round;

static void transform_task(const void *params, int64_t task, const worker *w) {
    const winograd_round *s = params;
    const conv_shape *shape = &s->of.shape;
    const dense_kernels *k = w->kernels->dense;
    const int64_t panel_stride = WINOGRAD_POINTS * s->point_stride;
    memset(w->local, 0, (size_t)larger_of(shape->inputs, shape->outputs) * sizeof(float));
    const item_range range = share_of(s->transforms, task);
    for (int64_t i = range.first; i < range.end; i++) {
        const tile_position at = find_tile(shape, s->tiles.first + i);
        winograd_points to = {place_to_write(w, &s->points) + i * k->tile_columns, s->point_stride,
                              panel_stride};
        const float *pixels[WINOGRAD_POINTS];
        find_square(w, &s->of.x, patch_of(shape, at), WINOGRAD_PATCH, 0, pixels);
        k->winograd_input(pixels, shape->inputs, to);
        to.data += s->input_panels * panel_stride;
        find_square(w, &s->of.dy, at, WINOGRAD_TILE, 0, pixels);
        k->winograd_gradient(pixels, shape->outputs, to);
    }
}

/* Sets sums[point, input, output], in rows of `width`. */
static void multiply_points(const winograd_round *s, const worker *w, const filter_block *b,
                            int64_t width, float *sums) {
    const dense_kernels *k = w->kernels->dense;
    const int64_t panel_stride = WINOGRAD_POINTS * s->point_stride;
    const float *points = place_to_read(w, &s->points);
    int64_t counting[ROUND_TILES];
    int64_t tile_offsets[ROUND_TILES];
    for (int64_t i = 0; i < ROUND_TILES; i++) {
        counting[i] = i;
        tile_offsets[i] = i * k->tile_columns;
    }
    block_product call = {.rows = b->inputs,
                          .columns = width,
                          .depth = s->tiles.end - s->tiles.first,
                          .a = points + b->input / k->tile_columns * panel_stride,
                          .row_offsets = counting,
                          .depth_offsets = tile_offsets,
                          .b = points +
                               (s->input_panels + b->output / k->tile_columns) * panel_stride,
                          .b_stride = k->tile_columns,
                          .panel_stride = panel_stride,
                          .c = sums,
                          .c_stride = width};
    for (int point = 0; point < WINOGRAD_POINTS; point++) {
        k->multiply(&call);
        call.a += s->point_stride;
        call.b += s->point_stride;
        call.c += s->sum_stride;
    }
}

static void block_task(const void *params, int64_t task, const worker *w) {
    const winograd_round *s = params;
    const dense_kernels *k = w->kernels->dense;
    filter_block b = {.input = task % s->input_panels * k->tile_columns,
                      .output = task / s->input_panels * s->block_outputs};
    b.inputs = smaller_of(k->tile_columns, s->of.shape.inputs - b.input);
    b.outputs = smaller_of(s->block_outputs, s->of.shape.outputs - b.output);
    const int64_t width = round_up(b.outputs, k->lanes);
    float *windows =
        s->windows.in_buffer ? place_to_write(w, &s->windows) + task * s->block_floats : w->local;
    float *sums = (float *)w->local + s->block_floats;

    multiply_points(s, w, &b, width, sums);
    const bool finite = k->winograd_windows(sums, s->sum_stride, b.inputs, width, windows,
                                            s->window_stride, !s->is_first);
    if (!s->is_last)
        return;
    /* The transforms would spread an infinity over a whole window, and make NaN of it. */
    if (!finite)
        correlate_block(&s->of, w, &b, (item_range){0, s->of.pixels}, windows, s->window_stride,
                        sums);
    store_block(&s->of, w, &b, windows, s->window_stride, place_to_write(w, &s->of.dw));
}

bool winograd_weight_grad_pays(const dense_kernels *k, const conv_shape *s) {
    if (!suits_winograd(s))
        return false;
    const int64_t tiles = count_tiles(s);
    const int64_t output_vectors = piece_count(s->outputs, k->lanes);
    const double filter_vectors = (double)s->inputs * (double)output_vectors;
    const double direct_cycles =
        filter_vectors * (double)(s->images * s->y.output * s->x.output) * WINOGRAD_TAPS / 2;
    const double cycles =
        filter_vectors * ((double)tiles * WINOGRAD_POINTS / 2 +
                          (double)piece_count(tiles, ROUND_TILES) * WINDOW_CYCLES) +
        (double)(piece_count(s->inputs, k->lanes) + output_vectors) * (double)tiles * TILE_CYCLES;
    return cycles < 0.9 * direct_cycles;
}

void plan_winograd_weight_grad(planning *p, const weight_grad *of) {
    const dense_kernels *k = p->kernels->dense;
    const conv_shape *shape = &of->shape;
    const sharing rounds = {count_tiles(shape), piece_count(count_tiles(shape), ROUND_TILES)};
    winograd_round s = {.of = *of,
                        .point_stride =
                            odd_lines(piece_count(rounds.items, rounds.tasks) * k->tile_columns),
                        .input_panels = piece_count(shape->inputs, k->tile_columns),
                        .block_outputs = round_up(BLOCK_OUTPUTS, k->tile_columns)};
    s.sum_stride = odd_lines(k->tile_columns * s.block_outputs);
    s.window_stride = s.block_outputs;
    s.block_floats = k->tile_columns * WINOGRAD_TAPS * s.window_stride;

    const int64_t panels = s.input_panels + piece_count(shape->outputs, k->tile_columns);
    const view points =
        plan_scratch(p, RUSH_F32, 3, (int64_t[]){panels, WINOGRAD_POINTS, s.point_stride}, NULL);
    s.points = place_of(&points);
    const int64_t blocks = s.input_panels * piece_count(shape->outputs, s.block_outputs);
    if (rounds.tasks > 1) {
        const view windows =
            plan_scratch(p, RUSH_F32, 2, (int64_t[]){blocks, s.block_floats}, NULL);
        s.windows = place_of(&windows);
    }
    const int64_t local_floats = s.block_floats + larger_of(WINOGRAD_POINTS * s.sum_stride,
                                                            correlation_floats(k, s.block_outputs));
    const int64_t vectors = piece_count(shape->inputs + shape->outputs, k->lanes);
    for (int64_t round = 0; round < rounds.tasks; round++) {
        s.tiles = share_of(rounds, round);
        s.is_first = round == 0;
        s.is_last = round == rounds.tasks - 1;
        s.transforms = plan_sharing(p, s.tiles.end - s.tiles.first, (double)vectors * TILE_CYCLES);
        plan_phase(p, transform_task, &s, sizeof s, s.transforms.tasks,
                   (size_t)larger_of(shape->inputs, shape->outputs) * sizeof(float));
        plan_phase(p, block_task, &s, sizeof s, blocks, (size_t)local_floats * sizeof(float));
    }
}
