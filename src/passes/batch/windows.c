/* The batching rules for convolution and max pooling. Pictures of different sizes are cut into
 * patches of one size, which the ordinary kernel takes as one batch of small images.
 *
 * Windows read a *fine* picture, and each gives a pixel of a *coarse* one. A patch holds the
 * windows of one tile of coarse pixels. */
#include "passes/batch/layers.h"
#include "passes/batch/rules.h"

/* A tile's sides, where windows overlap. Longer ones copy fewer pixels twice, but reach further
 * past the picture's end. A square of 4 is also Winograd's tile. */
enum { PICTURE_TILE = 4, SIGNAL_TILE = 8 };

/* One side of the windows. The first three are numbers. */
typedef struct window_side {
    dim window, stride, dilation, before;
} window_side;

typedef struct tiling {
    window_side sides[2];
    dim tile[2], patch[2];
    pixel_space fine, coarse, tiles;
} tiling;

static dim choose_tile(const tiling *t, int side) {
    const window_side s = t->sides[side];
    const dim outputs = t->coarse.shape[IMAGE_HEIGHT + side];
    /* A dilated window's patch leaves out its gaps, so it serves no other window. */
    if (s.stride >= s.window || s.dilation > 1)
        return 1;
    const dim tile = t->coarse.shape[IMAGE_WIDTH - side] == 1 ? SIGNAL_TILE : PICTURE_TILE;
    return dim_is_number(outputs) && outputs < 2 * tile ? outputs : tile;
}

static tiling tiling_of(batcher *b, const window_side *sides, type fine, type coarse, bool groups) {
    graph *g = b->to;
    tiling t = {{sides[0], sides[1]}, .fine = pixels_of(b, fine), .coarse = pixels_of(b, coarse)};
    t.tiles = t.coarse;
    for (int side = 0; side < 2; side++) {
        t.tile[side] = groups ? choose_tile(&t, side) : 1;
        t.patch[side] = (t.tile[side] - 1) * sides[side].stride + sides[side].window;
        dim *count = &t.tiles.shape[IMAGE_HEIGHT + side];
        *count =
            size_apply(g->sizes, SIZE_DIV, size_add(g, *count, t.tile[side] - 1), t.tile[side]);
    }
    t.tiles.size = axes_size(g, (type){RUSH_I64, IMAGE_RANK, t.tiles.shape}, t.tiles.axes);
    return t;
}

static value times_number(graph *g, value x, int64_t factor) {
    return factor == 1 ? x : emit_mul(g, x, graph_integer(g, RUSH_I64, factor));
}

/* The fine coordinates of the patches' pixels, which broadcast to [tiles, height, width]. They may
 * lie outside the picture. */
static void find_patch_coordinates(batcher *b, const tiling *t, value *coordinates) {
    graph *g = b->to;
    find_pixel_coordinates(b, &t->tiles, coordinates);
    for (int side = 0; side < 2; side++) {
        const window_side s = t->sides[side];
        value *coordinate = &coordinates[IMAGE_HEIGHT + side];
        value start = emit_sub(g, times_number(g, *coordinate, t->tile[side] * s.stride),
                               batch_size_by_row(b, s.before, t->tiles.size));
        value steps = align_rows(g, emit_iota(g, t->patch[side], 0, s.dilation), 2 - side);
        *coordinate = emit_add(g, align_rows(g, start, 3), steps);
    }
}

/* The nearest coordinate that lies in the fine picture. */
static value clamp_to_picture(batcher *b, const tiling *t, int axis, value coordinate) {
    graph *g = b->to;
    value last = batch_size_by_row(b, size_sub(g, t->fine.shape[axis], 1), t->tiles.size);
    coordinate = emit_binary(g, OP_MAX, coordinate, emit_number(g, coordinate, 0));
    return emit_binary(g, OP_MIN, coordinate, align_rows(g, last, 3));
}

/* i64[tiles, height, width]: each patch's fine pixels. One more, after the last, is the padding. */
static value index_patches(batcher *b, const tiling *t) {
    graph *g = b->to;
    value at[IMAGE_RANK] = {NULL};
    find_patch_coordinates(b, t, at);
    value inside[2];
    for (int axis = IMAGE_HEIGHT; axis < IMAGE_RANK; axis++)
        inside[axis - IMAGE_HEIGHT] =
            emit_binary(g, OP_EQ, at[axis], clamp_to_picture(b, t, axis, at[axis]));
    return emit_where(g, emit_binary(g, OP_AND, inside[0], inside[1]),
                      pixel_index(b, &t->fine, t->tiles.size, at),
                      emit_size(g, RUSH_I64, batch_total(b, t->fine.size)));
}

/* i64[coarse pixels]: where each is among the pixels of all tiles. NULL if that is its own place.
 */
static value index_tiles(batcher *b, const tiling *t) {
    graph *g = b->to;
    if (t->tile[0] == 1 && t->tile[1] == 1)
        return NULL;
    value at[IMAGE_RANK] = {NULL};
    value within[2];
    find_pixel_coordinates(b, &t->coarse, at);
    for (int side = 0; side < 2; side++) {
        value tile = graph_integer(g, RUSH_I64, t->tile[side]);
        within[side] = emit_binary(g, OP_REM, at[IMAGE_HEIGHT + side], tile);
        at[IMAGE_HEIGHT + side] = emit_div(g, at[IMAGE_HEIGHT + side], tile);
    }
    value index = pixel_index(b, &t->tiles, t->coarse.size, at);
    for (int side = 0; side < 2; side++)
        index = emit_add(g, times_number(g, index, t->tile[side]), within[side]);
    return index;
}

/* Between [tiles * height * width, C] and images. */

static value as_images(batcher *b, const tiling *t, value pixels, const dim *sides) {
    graph *g = b->to;
    const dim shape[] = {batch_total(b, t->tiles.size), sides[0], sides[1],
                         size_along(g, pixels, -1)};
    return emit_permute(g, emit_reshape(g, pixels, IMAGE_RANK, shape), (dim[]){0, 3, 1, 2});
}

static value as_pixels(graph *g, value images) {
    if (graph_failed(g))
        return images;
    const dim *shape = images->type.shape;
    const dim pixels = size_mul(g, shape[0], size_product(g, shape + IMAGE_HEIGHT, 2));
    return emit_reshape(g, emit_permute(g, images, (dim[]){0, 2, 3, 1}), 2,
                        (dim[]){pixels, shape[IMAGE_CHANNELS]});
}

/* Whether each window is one pixel, and the two pictures are alike. */
static bool is_pointwise(const batcher *b, const tiling *t) {
    bool same = true;
    for (int side = 0; side < 2; side++) {
        const window_side s = t->sides[side];
        same = same && s.window == 1 && s.stride == 1 && s.before == 0 &&
               size_equal(b->to->sizes, t->fine.shape[IMAGE_HEIGHT + side],
                          t->coarse.shape[IMAGE_HEIGHT + side]);
    }
    return same;
}

static value convolve_patches(graph *g, value n, const tiling *t, value images, value weights) {
    dim attrs[CONV_ATTRS] = {[CONV_GROUPS] = n->is.attrs[CONV_GROUPS]};
    for (int side = 0; side < 2; side++) {
        attrs[CONV_STRIDE + side] = t->tile[side] == 1 ? 1 : t->sides[side].stride;
        attrs[CONV_DILATION + side] = 1;
    }
    return as_pixels(g, emit_node(g, n->is.op, (value[]){images, weights}, 2, attrs, CONV_ATTRS));
}

static value convolve(batcher *b, value n, const tiling *t, value pixels, value weights) {
    graph *g = b->to;
    if (!is_pointwise(b, t))
        pixels = emit_take(g, emit_pad(g, pixels, 0, 0, 1, 0), index_patches(b, t), 0);
    value tiles = convolve_patches(g, n, t, as_images(b, t, pixels, t->patch), weights);
    value index = index_tiles(b, t);
    return index ? emit_take(g, tiles, index, 0) : tiles;
}

/* The transpose of each of those steps, from the last to the first. */
static value convolve_transposed(batcher *b, value n, const tiling *t, value pixels,
                                 value weights) {
    graph *g = b->to;
    value index = index_tiles(b, t);
    if (index) {
        const dim shape[] = {size_mul(g, batch_total(b, t->tiles.size), t->tile[0] * t->tile[1]),
                             t->coarse.shape[IMAGE_CHANNELS]};
        pixels = emit_take_gradient(g, (type){n->type.dtype, 2, shape}, index, 0, pixels);
    }
    value tiles = emit_widen(g, as_images(b, t, pixels, t->tile));
    pixels = convolve_patches(g, n, t, tiles, emit_widen(g, weights));
    if (!is_pointwise(b, t)) {
        pixels = add_at_pixels(b, &t->fine, 1, index_patches(b, t), pixels);
        pixels = emit_slice(g, pixels, 0, 0, batch_total(b, t->fine.size), 1);
    }
    return emit_cast(g, pixels, n->type.dtype);
}

static bool are_numbers(const window_side *sides) {
    for (int side = 0; side < 2; side++)
        if (!dim_is_number(sides[side].window) || !dim_is_number(sides[side].stride) ||
            !dim_is_number(sides[side].dilation))
            return false;
    return true;
}

bool batch_conv(batcher *b, value n, const batched *in, batched *out) {
    if (batch_along_first_axis(b, n, in, out, 1))
        return true;
    if (in[1].is_batched)
        return batch_decline(b, "its weights differ between examples");
    const dim *attrs = n->is.attrs;
    window_side sides[2];
    for (int side = 0; side < 2; side++)
        sides[side] = (window_side){size_along(b->to, in[1].data, IMAGE_HEIGHT + side),
                                    attrs[CONV_STRIDE + side], attrs[CONV_DILATION + side],
                                    attrs[CONV_BEFORE + side]};
    if (!are_numbers(sides))
        return batch_decline(b, "its window or its stride is not a fixed number");
    const bool forward = n->is.op == OP_CONV;
    const tiling t =
        tiling_of(b, sides, forward ? in[0].type : n->type, forward ? n->type : in[0].type, true);
    value pixels =
        (forward ? convolve : convolve_transposed)(b, n, &t, lay_pixels(b, in[0]), in[1].data);
    *out = unlay_pixels(b, n->type, pixels);
    return true;
}

/* A result is as large as the weights, so there is little to gain on one kernel call for each. */
bool batch_conv_weight_grad(batcher *b, value n, const batched *in, batched *out) {
    (void)n;
    (void)in;
    (void)out;
    return batch_decline(b, "each example has its own gradient of the weights");
}

static value emit_flat(graph *g, value images) {
    if (graph_failed(g))
        return images;
    const dim *shape = images->type.shape;
    const dim flat[] = {shape[0], shape[IMAGE_CHANNELS], size_product(g, shape + IMAGE_HEIGHT, 2)};
    return emit_reshape(g, images, 3, flat);
}

static value spell_whole_maximum(graph *g, const operation *what) {
    value x = emit_flat(g, what->operands[0]);
    value positions = emit_along(g, OP_ARGMAX, x, -1);
    return emit_unsqueeze(g, what->op == OP_MAX_POOL ? emit_gather(g, x, positions, -1) : positions,
                          -1);
}

static bool covers_picture(const batcher *b, value n, const window_side *sides) {
    bool covers = true;
    for (int side = 0; side < 2; side++)
        covers = covers && n->is.attrs[POOL_OUTPUT + side] == 1 && sides[side].before == 0 &&
                 size_equal(b->to->sizes, sides[side].window,
                            n->is.operands[0]->type.shape[IMAGE_HEIGHT + side]);
    return covers;
}

/* Where a window leaves the picture, its patch repeats the nearest pixel, which changes neither the
 * maximum nor which pixel has it first. */
static value pool_patches(batcher *b, value n, const tiling *t, value pixels) {
    graph *g = b->to;
    value at[IMAGE_RANK] = {NULL};
    find_patch_coordinates(b, t, at);
    for (int axis = IMAGE_HEIGHT; axis < IMAGE_RANK; axis++)
        at[axis] = clamp_to_picture(b, t, axis, at[axis]);
    pixels = emit_take(g, pixels, pixel_index(b, &t->fine, t->tiles.size, at), 0);
    value patches = as_images(b, t, pixels, t->patch);
    const dim attrs[] = {1, 1, t->patch[0], t->patch[1], 1, 1, 0, 0, 1, 1};
    value pooled = as_pixels(g, emit_node(g, n->is.op, &patches, 1, attrs, n->is.attr_count));
    if (n->is.op == OP_MAX_POOL)
        return pooled;
    value width = align_rows(g, batch_size_by_row(b, t->fine.shape[IMAGE_WIDTH], t->tiles.size), 3);
    value positions = emit_add(g, emit_mul(g, at[IMAGE_HEIGHT], width), at[IMAGE_WIDTH]);
    const dim shape[] = {size_along(g, pooled, 0), t->patch[0] * t->patch[1]};
    return emit_gather(g, emit_reshape(g, positions, 2, shape), pooled, 1);
}

bool batch_max_pool(batcher *b, value n, const batched *in, batched *out) {
    if (batch_along_first_axis(b, n, in, out, 1))
        return true;
    const dim *attrs = n->is.attrs;
    window_side sides[2];
    for (int side = 0; side < 2; side++)
        sides[side] = (window_side){attrs[POOL_WINDOW + side], attrs[POOL_STRIDE + side],
                                    attrs[POOL_DILATION + side], attrs[POOL_PADDING + side]};
    if (sides[0].dilation != 1 || sides[1].dilation != 1)
        return batch_decline(b, "its window is dilated, and its pictures differ in size");
    if (covers_picture(b, n, sides))
        return batch_spelling(b, n, in, out, spell_whole_maximum);
    if (!are_numbers(sides) || batch_is_ragged(b, n->type.shape[IMAGE_CHANNELS]))
        return batch_decline(b, "its window or its channels differ between examples");
    const tiling t = tiling_of(b, sides, in[0].type, n->type, false);
    *out = unlay_pixels(b, n->type, pool_patches(b, n, &t, lay_pixels(b, in[0])));
    return true;
}

static value spell_max_pool_grad(graph *g, const operation *what) {
    const type t = what->operands[0]->type;
    value positions =
        emit_node(g, OP_ARGMAX_POOL, what->operands, 1, what->attrs, what->attr_count);
    value dy = emit_widen(g, what->operands[1]);
    value zeros = emit_flat(g, emit_zeros(g, (type){dy->type.dtype, t.rank, t.shape}));
    value dx = emit_scatter(g, zeros, emit_flat(g, positions), emit_flat(g, dy), -1, SCATTER_ADD);
    return emit_cast(g, emit_reshape(g, dx, t.rank, t.shape), t.dtype);
}

bool batch_max_pool_grad(batcher *b, value n, const batched *in, batched *out) {
    return batch_along_first_axis(b, n, in, out, 2) ||
           batch_spelling(b, n, in, out, spell_max_pool_grad);
}
