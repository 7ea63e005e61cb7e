/* The tiles of Winograd's method: where each lies, and the plain sums that replace one that fails.
 */
#include "cpu/winograd.h"

#include <string.h>

/* One tile along one axis. */
typedef struct tile_span {
    int64_t origin;
    int32_t first, end; /* of its stored pixels */
    int32_t end_point;  /* it needs the points from `first` up to this */
} tile_span;

static tile_span span_of(const tile_axis *a, int64_t size, int64_t pixels, int64_t index) {
    const int64_t first = index < a->late;
    const int64_t shortened = index - (a->tiles - a->early);
    const int64_t lacks_last = shortened >= 0;
    const int64_t origin = index * size - smaller_of(index + 1, a->late) - larger_of(shortened, 0);
    return (tile_span){origin, (int32_t)first,
                       (int32_t)smaller_of(size - lacks_last, pixels - origin),
                       (int32_t)(WINOGRAD_PATCH - lacks_last)};
}

/* A mask for each point: all ones where the tile needs it. */
static void mark_points(tile_span down, tile_span across, int32_t *needed) {
    for (int32_t y = 0; y < WINOGRAD_PATCH; y++)
        for (int32_t x = 0; x < WINOGRAD_PATCH; x++)
            *needed++ = -(y >= down.first && y < down.end_point && x >= across.first &&
                          x < across.end_point);
}

static bool have_same_points(tile_span a, tile_span b) {
    return a.first == b.first && a.end_point == b.end_point;
}

/* Turns the tiles' masks into rows. Points lie an odd count of rows apart, or they would crowd a
 * few sets of the cache. */
static void number_rows(tile_block *b, int32_t last) {
    int32_t next[WINOGRAD_POINTS];
    for (int32_t point = 0, start = 0; point < WINOGRAD_POINTS; point++) {
        next[point] = b->starts[point] = start;
        start += b->counts[point] + (b->counts[point] > 0 && b->counts[point] % 2 == 0);
    }
    for (int64_t i = 0; i < b->count; i++) {
        int32_t *rows = b->tiles[i].rows;
        for (int point = 0; point < WINOGRAD_POINTS; point++) {
            const int32_t needed = rows[point];
            rows[point] = (next[point] & needed) | (last & ~needed);
            next[point] -= needed;
        }
    }
}

void describe_block(const winograd *s, int64_t number, tile_block *b) {
    const item_range tiles = share_of(s->blocks, number);
    const int64_t height = s->shape.y.output;
    const int64_t width = s->shape.x.output;
    int32_t needed[WINOGRAD_POINTS];
    int32_t counts[WINOGRAD_POINTS] = {0};
    b->count = tiles.end - tiles.first;
    int64_t column = tiles.first % s->across.tiles;
    for (int64_t i = 0, row = tiles.first / s->across.tiles; i < b->count; row++, column = 0) {
        const int64_t image = row / s->down.tiles;
        const tile_span down = span_of(&s->down, s->tile_size, height, row % s->down.tiles);
        tile_span marked = {.first = -1};
        for (; column < s->across.tiles && i < b->count; column++, i++) {
            const tile_span across = span_of(&s->across, s->tile_size, width, column);
            winograd_tile *t = &b->tiles[i];
            t->first_y = down.first;
            t->end_y = down.end;
            t->first_x = across.first;
            t->end_x = across.end;
            t->pixel =
                (image * height + down.origin + down.first) * width + across.origin + across.first;
            b->positions[i] = (tile_position){image, down.origin, across.origin};
            if (!have_same_points(across, marked))
                mark_points(down, marked = across, needed);
            memcpy(t->rows, needed, sizeof needed);
            for (int point = 0; point < WINOGRAD_POINTS; point++)
                counts[point] -= needed[point];
        }
    }
    b->tiles[b->count].pixel = b->tiles[b->count - 1].pixel + s->tile_size;
    memcpy(b->counts, counts, sizeof counts);
    number_rows(b, (int32_t)s->rows - 1);
}

enum {
    DIRECT_CHANNELS = 8,
    DIRECT_SIDE = WINOGRAD_PATCH * WINOGRAD_STRIDE_MAX,
    DIRECT_LINE = DIRECT_SIDE * DIRECT_CHANNELS
};

/* Copies some channels of the pixels that a tile's windows cover, with zeros for padding. */
static void copy_patch(const winograd *s, const worker *w, tile_position at, int64_t channel,
                       int64_t channels, float *patch) {
    const conv_shape *shape = &s->shape;
    const int64_t *strides = s->x.layout.strides;
    const int64_t side = WINOGRAD_PATCH * shape->y.stride;
    const float *image = view_element(w, &s->x, at.image * strides[0] + channel * strides[1]);
    for (int64_t i = 0; i < side * side; i++) {
        const int64_t y = conv_source(&shape->y, at.y, i / side);
        const int64_t x = conv_source(&shape->x, at.x, i % side);
        const bool inside = y >= 0 && y < shape->y.input && x >= 0 && x < shape->x.input;
        float *to = patch + i / side * DIRECT_LINE + i % side * DIRECT_CHANNELS;
        for (int64_t c = 0; c < channels; c++)
            to[c] = inside ? image[y * strides[2] + x * strides[3] + c * strides[1]] : 0;
    }
}

void convolve_directly(const winograd *s, const worker *w, const winograd_result *r,
                       const winograd_tile *t, tile_position at, int64_t column) {
    const dense_kernels *k = w->kernels->dense;
    const int64_t stride = s->shape.y.stride;
    const int64_t side = s->shape.y.window;
    const int64_t height = t->end_y - t->first_y;
    const int64_t width = t->end_x - t->first_x;
    const nest pixels = {{1, height, width}, {0, stride * DIRECT_LINE, stride * DIRECT_CHANNELS}};
    const nest window = {{DIRECT_CHANNELS, side, side}, {1, DIRECT_LINE, DIRECT_CHANNELS}};
    float patch[DIRECT_SIDE * DIRECT_LINE];
    int64_t row_offsets[WINOGRAD_TILE_MAX * WINOGRAD_TILE_MAX];
    int64_t depth_offsets[DIRECT_CHANNELS * WINOGRAD_WINDOW_MAX * WINOGRAD_WINDOW_MAX];
    nest_offsets(&pixels, 0, height * width, row_offsets);
    nest_offsets(&window, 0, DIRECT_CHANNELS * side * side, depth_offsets);
    block_product call = {.rows = height * width,
                          .columns = r->columns,
                          .a = patch,
                          .row_offsets = row_offsets,
                          .depth_offsets = depth_offsets,
                          .b_stride = s->width,
                          .c = local_floats(w, s->sums_at + s->rows * s->strip),
                          .c_stride = r->columns};
    at.y += t->first_y;
    at.x += t->first_x;
    for (int64_t channel = 0; channel < s->shape.inputs; channel += DIRECT_CHANNELS) {
        const int64_t channels = smaller_of(DIRECT_CHANNELS, s->shape.inputs - channel);
        const piece part = winograd_piece(s, w, channel, channels, column);
        copy_patch(s, w, at, channel, channels, patch);
        call.depth = part.depth;
        call.b = winograd_panel(s, w, &part);
        call.accumulates = channel > 0;
        k->multiply(&call);
    }
    for (int64_t y = 0; y < height; y++) {
        const int64_t pixel = t->pixel + y * r->line;
        const finish terms = finishing_terms(&s->of.finishing, w, pixel, column);
        float *line = r->y + pixel * r->stride;
        for (int64_t x = 0; x < width; x++)
            memcpy(line + x * r->stride, call.c + (y * width + x) * r->columns,
                   (size_t)r->columns * sizeof(float));
        k->finish(&terms, line, r->stride, width, r->columns);
    }
}
