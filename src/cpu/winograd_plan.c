/* Plans a convolution by Winograd's method: its tiles, whether they pay, and their blocks. */
#include "cpu/winograd.h"

#include <string.h>

enum {
    /* For one vector: to transform a tile of the image or of the result, cache misses included; to
     * make one point of the weights; and to load and store a sum, in steps of the depth. */
    TILE_CYCLES = 130,
    WEIGHT_CYCLES = 2,
    SUM_STEPS = 4,
    CHANNELS_MIN = 8,
    /* The most transformed weights that are kept for all blocks, and those blocks' tiles. */
    KEPT_FLOATS = 48 * 1024,
    KEPT_BLOCK_TILES = 24,
    /* Up to so many, making the weights costs most, and shallow pieces keep them nearest. */
    FEW_TILES = 8
};

static tile_axis cut_axis(int64_t pixels, int64_t size) {
    const int64_t tiles = piece_count(pixels, size);
    const int64_t spare = tiles * size - pixels;
    const int64_t late = smaller_of(spare, tiles);
    return (tile_axis){tiles, late, smaller_of(spare - late, tiles)};
}

static bool suits_winograd(const conv_shape *s) {
    const conv_axis *y = &s->y;
    const conv_axis *x = &s->x;
    if (y->window != x->window || y->stride != x->stride || y->dilation != 1 || x->dilation != 1 ||
        y->input == 0 || x->input == 0 || s->groups != 1)
        return false;
    const int64_t taps = piece_count(y->window, y->stride);
    return y->stride <= WINOGRAD_STRIDE_MAX && y->window <= WINOGRAD_WINDOW_MAX && taps >= 2 &&
           taps < WINOGRAD_PATCH && s->inputs * y->stride * y->stride >= CHANNELS_MIN;
}

static conv_axis folded_axis(const conv_axis *a) {
    const int64_t taps = piece_count(a->window, a->stride);
    return (conv_axis){.input = a->output + taps - 1,
                       .output = a->output,
                       .window = taps,
                       .stride = 1,
                       .dilation = 1};
}

static winograd cut_into_tiles(const conv_shape *shape) {
    winograd s = {.shape = *shape, .seen = *shape, .folds = shape->inputs < CHANNELS_MIN};
    if (s.folds) {
        s.seen.inputs *= shape->y.stride * shape->x.stride;
        s.seen.y = folded_axis(&shape->y);
        s.seen.x = folded_axis(&shape->x);
    }
    s.phases = s.seen.y.stride;
    s.taps = phase_taps(&s, 0);
    s.tile_size = WINOGRAD_PATCH + 1 - s.taps;
    s.down = cut_axis(shape->y.output, s.tile_size);
    s.across = cut_axis(shape->x.output, s.tile_size);
    s.blocks.items = shape->images * s.down.tiles * s.across.tiles;
    s.panels = piece_count(s.seen.inputs, LINE_FLOATS);
    return s;
}

/* The multiplications along one axis. A phase that lacks a tap has no point at infinity. */
static double axis_products(const winograd *s, const tile_axis *a) {
    int64_t products = 0;
    for (int64_t phase = 0; phase < s->phases; phase++)
        products += (WINOGRAD_PATCH - 1) * a->tiles - a->late +
                    (phase_taps(s, phase) == s->taps ? a->tiles - a->early : 0);
    return (double)products;
}

static double winograd_cycles(const dense_kernels *k, const winograd *s) {
    const int64_t phases = s->phases * s->phases;
    const int64_t vectors = round_up(s->seen.outputs, k->winograd->columns) / k->lanes;
    const double products = (double)s->shape.images * axis_products(s, &s->down) *
                            axis_products(s, &s->across) * (double)(s->seen.inputs + SUM_STEPS);
    const double weights = (double)(piece_count(s->blocks.items, BLOCK_TILES_MAX) * s->seen.inputs *
                                    WINOGRAD_POINTS * s->phases * WEIGHT_CYCLES);
    const int64_t transforms = phases * piece_count(s->seen.inputs, k->lanes) + vectors;
    return (double)vectors * (products / 2 + weights) +
           (double)transforms * (double)s->blocks.items * TILE_CYCLES;
}

bool winograd_pays(const dense_kernels *k, const conv_shape *s) {
    if (!suits_winograd(s))
        return false;
    const winograd cut = cut_into_tiles(s);
    const double direct_cycles =
        (double)(s->images * s->y.output * s->x.output) *
        (double)(s->inputs * piece_count(s->outputs, k->lanes) * s->y.window * s->x.window) / 2;
    return winograd_cycles(k, &cut) < 0.95 * direct_cycles;
}

/* Each pixel of the folded image holds a square of pixels, padding included: [channel, y, x]. */
typedef struct folding {
    conv_shape shape;
    view from, to;
    sharing rows;
} folding;

static void fold_task(const void *params, int64_t task, const worker *w) {
    const folding *f = params;
    const conv_shape *s = &f->shape;
    const int64_t *strides = f->from.layout.strides;
    const int64_t channels = f->to.layout.shape[1];
    const int64_t height = f->to.layout.shape[2];
    const int64_t width = f->to.layout.shape[3];
    const item_range rows = share_of(f->rows, task);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *to = view_element(w, &f->to, row * width * channels);
        memset(to, 0, (size_t)(width * channels) * sizeof(float));
        for (int64_t c = 0; c < channels; c++) {
            const int64_t y = conv_source(&s->y, row % height, c / s->x.stride % s->y.stride);
            if (y < 0 || y >= s->y.input)
                continue;
            const float *line = view_element(w, &f->from,
                                             row / height * strides[0] + y * strides[2] +
                                                 c / (s->y.stride * s->x.stride) * strides[1]);
            conv_axis across = s->x;
            across.output = width;
            const item_range inside = conv_outputs_inside(&across, c % across.stride);
            int64_t at = conv_source(&across, inside.first, c % across.stride) * strides[3];
            const int64_t gap = across.stride * strides[3];
            for (int64_t x = inside.first; x < inside.end; x++, at += gap)
                to[x * channels + c] = line[at];
        }
    }
}

static void plan_image(planning *p, winograd *s) {
    const view *x = &p->step->operands[0];
    if (!s->folds) {
        s->image = s->x = plan_adjacent_channels(p, x);
        return;
    }
    s->x = x->layout.dtype == RUSH_F32 ? *x : plan_dense(p, x, RUSH_F32, NULL);
    const int64_t shape[4] = {s->seen.images, s->seen.inputs, s->seen.y.input, s->seen.x.input};
    s->image = plan_scratch(p, RUSH_F32, 4, shape, CHANNELS_LAST);
    const folding f = {s->shape, s->x, s->image,
                       plan_sharing(p, shape[0] * shape[2], (double)(shape[1] * shape[3]))};
    plan_phase(p, fold_task, &f, sizeof f, f.rows.tasks, 0);
}

static void choose_blocks(const planning *p, winograd *s, int64_t block_tiles) {
    const winograd_kernels *k = p->kernels->dense->winograd;
    const int64_t tiles = s->blocks.items;
    const int64_t strips = piece_count(s->of.columns, k->columns);
    const double cycles = winograd_cycles(p->kernels->dense, s) / (double)(tiles * strips);
    const int64_t threads = smaller_of(p->threads, plan_task_count(p, tiles * strips, cycles));
    s->blocks.tasks = piece_count(tiles, block_tiles);
    s->column_blocks = 1;
    if (s->blocks.tasks >= threads) {
        s->blocks.tasks = smaller_of(tiles, round_up(s->blocks.tasks, threads));
        return;
    }
    s->column_blocks = smaller_of(strips, piece_count(8 * threads, s->blocks.tasks));
    s->blocks.tasks =
        larger_of(s->blocks.tasks, smaller_of(piece_count(threads, strips), tiles / k->strip_rows));
}

static place plan_floats(planning *p, int64_t count, int64_t floats) {
    const view scratch = plan_scratch(p, RUSH_F32, 2, (int64_t[]){count, floats}, NULL);
    return place_of(&scratch);
}

static void lay_out_local_memory(const winograd_kernels *k, winograd *s) {
    const int64_t window = s->shape.y.window * s->shape.x.window;
    /* The sums also serve a tile that is computed directly. */
    const int64_t sum_rows = s->rows + (int64_t)WINOGRAD_TILE_MAX * WINOGRAD_TILE_MAX;
    s->block_at = s->panels * LINE_FLOATS;
    s->inputs_at = s->block_at + round_up(sizeof(tile_block) / sizeof(float), LINE_FLOATS);
    s->panel_at = s->inputs_at + (s->column_blocks > 1 ? 0 : block_input_floats(s));
    s->weights_at = s->panel_at + (s->of.packed ? 0 : window * s->depth * s->width);
    s->sums_at =
        s->weights_at +
        larger_of(s->row_floats, s->folds ? s->seen.inputs * s->taps * s->taps * k->columns : 0);
    s->rest_at = s->sums_at + round_up(sum_rows * k->columns, LINE_FLOATS);
}

void plan_winograd(planning *p, const conv_shape *shape, const product *direct) {
    const dense_kernels *dense = p->kernels->dense;
    const winograd_kernels *k = dense->winograd;
    winograd s = cut_into_tiles(shape);
    s.of = *direct;
    s.width = panel_width(dense, shape->outputs);
    plan_image(p, &s);

    const int64_t strips = piece_count(shape->outputs, k->columns);
    const int64_t all_weights =
        s.phases * s.phases * WINOGRAD_POINTS * s.seen.inputs * strips * k->columns;
    const bool keeps = s.folds || (all_weights <= KEPT_FLOATS && s.blocks.items > BLOCK_TILES_MAX);
    choose_blocks(p, &s, keeps ? KEPT_BLOCK_TILES : BLOCK_TILES_MAX);
    const int64_t block_tiles = piece_count(s.blocks.items, s.blocks.tasks);
    s.rows = block_rows(block_tiles);
    const int64_t deepest = keeps ? s.panels : block_tiles <= FEW_TILES ? 2 : 4;
    s.depth = piece_count(s.panels, piece_count(s.panels, deepest)) * LINE_FLOATS;
    s.row_floats = smaller_of(s.depth, round_up(s.seen.inputs, WINOGRAD_DEPTH_UNIT)) *
                   WINOGRAD_PATCH * k->columns;
    lay_out_local_memory(k, &s);

    const size_t local_bytes = (size_t)s.rest_at * sizeof(float);
    if (keeps) {
        s.weights = plan_floats(p, strips, column_weight_floats(&s));
        plan_phase(p, winograd_weights_task, &s, sizeof s, strips, local_bytes);
    }
    if (s.column_blocks > 1) {
        s.inputs = plan_floats(p, s.blocks.tasks, block_input_floats(&s));
        s.transforms =
            plan_sharing(p, s.blocks.tasks * s.phases * s.phases * s.panels,
                         (double)(block_tiles * LINE_FLOATS / dense->lanes) * TILE_CYCLES);
        plan_phase(p, winograd_inputs_task, &s, sizeof s, s.transforms.tasks, local_bytes);
    }
    plan_phase(p, winograd_task, &s, sizeof s, s.blocks.tasks * s.column_blocks,
               local_bytes + finishing_local_bytes(&s.of.finishing));
}
