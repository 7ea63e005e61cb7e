/* Blocking for matrix products. A task is a block of the result. It takes the right operand a piece
 * at a time, and fetches the next piece while the tiles work on this one. */
#include "cpu/product.h"

#include <math.h>

/* The work of a block that is large enough for its own overhead not to show. */
#define BLOCK_CYCLES 100e3

/* The most floats in a task's block of the result, which is read again while it is in cache. */
enum { RESULT_FLOATS = 32 * 1024 };

/* The piece of a row-major operand: so wide that its rows are runs of several cache lines. */
enum { WIDE_COLUMNS = 32 };

/* The rows of a large operand that are read side by side for each tile of the left one. */
enum { STREAM_DEPTH = 16 };

/* Lines fetched in one burst, few enough that they do not fill the queue of misses; and the fewest
 * steps between two bursts. */
enum { PAUSE_LINES = 4, PAUSE_STEPS = 8 };

/* A dot product ends with a sum across lanes, which only some depth repays. */
enum { DOT_DEPTH_PER_ROW = 8 };

/* How the right operand reaches the kernel. */
typedef enum route {
    ROUTE_PACKED,   /* as panels made beforehand */
    ROUTE_PACKING,  /* as panels made from each piece in turn */
    ROUTE_IN_PLACE, /* row-major, as it lies */
    ROUTE_DOT       /* column-major, as it lies */
} route;

typedef struct blocking {
    route route;
    int64_t column_unit;                /* at whose multiples blocks are cut */
    int64_t width;                      /* of a panel */
    int64_t piece_depth, piece_columns; /* of the right operand */
    int64_t near_columns;               /* of a piece, that one call of the kernel takes */
    int64_t row_blocks, column_blocks, blocks;
    bool looks_ahead;
    bool rows_outermost; /* whether consecutive blocks share their rows */
    int64_t tasks;
    size_t rows_at, depths_at, rest_at; /* in local memory, after the panels */
    product of;
} blocking;

typedef struct block {
    int64_t row, rows, column, columns;
    const float *a, *b; /* the matrices of its place in the batch */
    int64_t c_offset;   /* of its first element */
} block;

void nest_offsets(const nest *n, int64_t first, int64_t count, int64_t *offsets) {
    int64_t inner = first % n->shape[2];
    int64_t middle = first / n->shape[2] % n->shape[1];
    int64_t outer = first / n->shape[2] / n->shape[1];
    for (int64_t i = 0; i < count; i++) {
        offsets[i] = outer * n->strides[0] + middle * n->strides[1] + inner * n->strides[2];
        if (++inner < n->shape[2])
            continue;
        inner = 0;
        if (++middle < n->shape[1])
            continue;
        middle = 0;
        outer++;
    }
}

int64_t batch_count(const product *p) {
    int64_t count = 1;
    for (int axis = 0; axis < p->batch_rank; axis++)
        count *= p->batch[axis].size;
    return count;
}

batch_offsets batch_position(const product *p, int64_t index) {
    batch_offsets at = {0};
    for (int axis = p->batch_rank - 1; axis >= 0; axis--) {
        const batch_axis *along = &p->batch[axis];
        at.a += index % along->size * along->a_stride;
        at.b += index % along->size * along->b_stride;
        at.c += index % along->size * along->c_stride;
        index /= along->size;
    }
    return at;
}

void pace_lookahead(lookahead *ahead, int64_t tiles, int64_t depth) {
    const int64_t lines = ahead->runs * parts_of(ahead->run_bytes, LINE_BYTES);
    const int64_t each = larger(1, parts_of(lines, larger(1, tiles)));
    const int64_t pauses = larger(1, smaller(each / PAUSE_LINES, depth / PAUSE_STEPS));
    ahead->lines = parts_of(each, pauses);
    ahead->steps = larger(1, depth / pauses / PAUSE_STEPS) * PAUSE_STEPS;
}

/* The start of share `index` when `count` is cut into `shares` at multiples of `unit`. */
static int64_t cut_at(int64_t count, int64_t unit, int64_t shares, int64_t index) {
    return smaller(count, share_start(parts_of(count, unit), shares, index) * unit);
}

static block find_block(const blocking *s, const worker *w, int64_t index) {
    const product *p = &s->of;
    block b = {.rows = p->rows,
               .columns = p->columns,
               .a = place_to_read(w, &p->a),
               .b = place_to_read(w, &p->b)};
    if (s->blocks == 1)
        return b;

    const dense_kernels *k = w->kernels->dense;
    int64_t within = index % (s->row_blocks * s->column_blocks);
    int64_t i = s->rows_outermost ? within / s->column_blocks : within % s->row_blocks;
    int64_t j = s->rows_outermost ? within % s->column_blocks : within / s->row_blocks;
    b.row = cut_at(p->rows, k->tile_rows, s->row_blocks, i);
    b.rows = cut_at(p->rows, k->tile_rows, s->row_blocks, i + 1) - b.row;
    b.column = cut_at(p->columns, s->column_unit, s->column_blocks, j);
    b.columns = cut_at(p->columns, s->column_unit, s->column_blocks, j + 1) - b.column;

    const batch_offsets at = batch_position(p, index / (s->row_blocks * s->column_blocks));
    b.a += at.a;
    b.b += at.b;
    b.c_offset = at.c + b.row * p->c_stride + b.column;
    return b;
}

static piece piece_at(const blocking *s, const block *b, int64_t first, int64_t column) {
    return (piece){.matrix = b->b,
                   .first = first,
                   .depth = smaller(s->piece_depth, s->of.depth - first),
                   .column = column,
                   .columns = smaller(s->piece_columns, b->column + b->columns - column)};
}

const float *packed_piece(const product *of, int64_t width, const piece *p) {
    return p->matrix + p->column * of->depth + p->first * width;
}

void pack_piece(const dense_kernels *k, const product *of, int64_t width, const piece *p,
                float *panels) {
    pack_weights(k, &of->b_layout, p->matrix + p->column * of->b_layout.column_stride, p->first,
                 p->depth, p->columns, panels, width);
}

lookahead piece_memory(const product *of, int64_t width, const piece *p) {
    const weight_layout *l = &of->b_layout;
    const float *start = p->matrix;
    int64_t runs = 0;
    int64_t run = 0;
    int64_t stride = 0;
    if (of->packed) {
        start = packed_piece(of, width, p);
        runs = parts_of(p->columns, width);
        run = p->depth * width;
        stride = of->depth * width;
    } else if (l->taps == 1) {
        start += p->column * l->column_stride + p->first * l->channel_stride;
        bool by_rows = l->column_stride == 1;
        if (by_rows || l->channel_stride == 1)
            runs = by_rows ? p->depth : p->columns;
        run = by_rows ? p->columns : p->depth;
        stride = by_rows ? l->channel_stride : l->column_stride;
    }
    return lookahead_of(start, runs, run, stride);
}

/* What follows a piece: in its block, or else in the block that this thread most likely runs next.
 */
static lookahead memory_after(const blocking *s, const worker *w, const block *b, int64_t index,
                              const piece *p) {
    piece next;
    if (p->column + p->columns < b->column + b->columns) {
        next = piece_at(s, b, p->first, p->column + p->columns);
    } else if (p->first + p->depth < s->of.depth) {
        next = piece_at(s, b, p->first + p->depth, b->column);
    } else if (index + 1 < s->blocks) {
        block following = find_block(s, w, index + 1);
        next = piece_at(s, &following, 0, following.column);
    } else {
        return (lookahead){0};
    }
    return piece_memory(&s->of, s->width, &next);
}

/* Points the product at a piece, packing it if need be. */
static void supply_piece(const blocking *s, const worker *w, const piece *p, block_product *call) {
    const weight_layout *l = &s->of.b_layout;
    call->b_stride = s->width;
    if (s->route == ROUTE_PACKED) {
        call->b = packed_piece(&s->of, s->width, p);
        call->panel_stride = s->of.depth * s->width;
    } else if (s->route == ROUTE_IN_PLACE && p->columns % w->kernels->dense->lanes == 0) {
        call->b = p->matrix + p->column + p->first * l->channel_stride;
        call->b_stride = l->channel_stride;
        call->panel_stride = s->width;
    } else {
        pack_piece(w->kernels->dense, &s->of, s->width, p, w->local);
        call->b = w->local;
        call->panel_stride = p->depth * s->width;
    }
}

/* `row` and `column` place the block in the finishing's matrix. */
static void multiply_block(const blocking *s, const worker *w, const block *b, int64_t index,
                           int64_t row, int64_t column) {
    const product *p = &s->of;
    const dense_kernels *k = w->kernels->dense;
    float *c = place_to_write(w, &p->c) + b->c_offset;
    int64_t *depth_offsets = (int64_t *)((char *)w->local + s->depths_at);
    block_product call = {.rows = b->rows, .a = b->a, .a_stride = p->a_stride};
    call.c_stride = p->c_stride;
    call.fetches_result = b->rows > k->tile_rows;
    if (p->gathered) {
        int64_t *row_offsets = (int64_t *)((char *)w->local + s->rows_at);
        nest_offsets(&p->pixels, b->row, b->rows, row_offsets);
        call.row_offsets = row_offsets;
        call.depth_offsets = depth_offsets;
    }

    for (int64_t first = 0; first == 0 || first < p->depth; first += s->piece_depth) {
        call.depth = smaller(s->piece_depth, p->depth - first);
        call.accumulates = first > 0;
        const bool finishes = p->finishing.in_registers && first + call.depth == p->depth;
        if (p->gathered)
            nest_offsets(&p->window, first, call.depth, depth_offsets);
        else
            call.a = b->a + b->row * p->a_stride + first;

        for (int64_t j = 0; j < b->columns; j += s->piece_columns) {
            const piece now = piece_at(s, b, first, b->column + j);
            supply_piece(s, w, &now, &call);
            lookahead ahead;
            if (s->looks_ahead) {
                ahead = memory_after(s, w, b, index, &now);
                pace_lookahead(&ahead, tile_count(k, b->rows, now.columns), now.depth);
                call.ahead = &ahead;
            }
            for (int64_t near = j; near < j + now.columns; near += s->near_columns) {
                finish terms;
                if (finishes)
                    terms = finishing_terms(&p->finishing, w, row, column + near);
                call.finish = finishes ? &terms : NULL;
                call.columns = smaller(s->near_columns, j + now.columns - near);
                call.c = c + near;
                k->multiply(&call);
                call.b += s->near_columns / k->tile_columns * call.panel_stride;
            }
        }
    }
}

static void dot_block(const blocking *s, const worker *w, const block *b, int64_t row,
                      int64_t column) {
    const product *p = &s->of;
    const finish terms = finishing_terms(&p->finishing, w, row, column);
    const block_product call = {.rows = b->rows,
                                .columns = b->columns,
                                .depth = p->depth,
                                .a = b->a + b->row * p->a_stride,
                                .a_stride = p->a_stride,
                                .b = b->b + b->column * p->b_layout.column_stride,
                                .b_stride = p->b_layout.column_stride,
                                .c = place_to_write(w, &p->c) + b->c_offset,
                                .c_stride = p->c_stride,
                                .finish = p->finishing.in_registers ? &terms : NULL};
    w->kernels->dense->dot(&call);
}

static void product_task(const void *params, int64_t task, const worker *w) {
    const blocking *s = params;
    const product *p = &s->of;
    const int64_t end = share_start(s->blocks, s->tasks, task + 1);
    for (int64_t index = share_start(s->blocks, s->tasks, task); index < end; index++) {
        const block b = find_block(s, w, index);
        const int64_t row = b.c_offset / p->c_stride;
        const int64_t column = b.c_offset % p->c_stride;
        if (s->route == ROUTE_DOT)
            dot_block(s, w, &b, row, column);
        else
            multiply_block(s, w, &b, index, row, column);
        finishing_rest(&p->finishing, w, (char *)w->local + s->rest_at,
                       place_to_write(w, &p->c) + b.c_offset, p->c_stride, row, b.rows, column,
                       b.columns);
    }
}

static route choose_route(const dense_kernels *k, const product *p) {
    const weight_layout *l = &p->b_layout;
    if (p->packed)
        return ROUTE_PACKED;
    if (l->taps > 1)
        return ROUTE_PACKING;
    bool few = p->rows <= k->dot_rows && p->depth >= DOT_DEPTH_PER_ROW * p->rows;
    bool narrow = p->columns <= k->lanes / 2 && p->depth >= 2 * k->lanes;
    if (l->channel_stride == 1 && !p->gathered && (few || narrow))
        return ROUTE_DOT;
    bool small = p->depth * l->channel_stride <= k->near_floats;
    if (l->column_stride == 1 && (p->rows <= 2 * k->tile_rows || small))
        return ROUTE_IN_PLACE;
    return ROUTE_PACKING;
}

static void choose_pieces(const dense_kernels *k, blocking *s) {
    const product *p = &s->of;
    const bool row_major = !p->packed && p->b_layout.column_stride == 1;
    const bool large = p->depth * p->columns > k->near_floats;
    int64_t deepest = k->block_depth;
    if (row_major && large && s->route == ROUTE_IN_PLACE)
        deepest = STREAM_DEPTH * parts_of(p->rows, k->tile_rows);
    else if (p->packed && !p->gathered && p->rows <= k->tile_rows)
        deepest = larger(p->depth, 1);

    const int64_t depth = larger(p->depth, 1);
    s->width = panel_width(k, p->columns);
    s->piece_depth = smaller(deepest, whole_parts(parts_of(depth, parts_of(depth, deepest)), 16));
    s->piece_depth = smaller(s->piece_depth, depth);
    s->near_columns = larger(1, k->near_floats / (s->piece_depth * s->width)) * k->tile_columns;
    if (p->packed && p->rows <= k->tile_rows)
        s->near_columns = whole_parts(p->columns, k->tile_columns);
    s->piece_columns = s->near_columns;
    if (row_major && large)
        s->piece_columns = whole_parts(WIDE_COLUMNS, s->near_columns);
    s->column_unit =
        row_major && large && s->route == ROUTE_PACKING ? s->piece_columns : k->tile_columns;

    /* The processor follows by itself panels that are read once. */
    s->looks_ahead = large && (p->rows > k->tile_rows || !p->packed);
}

/* Whether so many equal blocks keep the threads busy for at least four fifths of the time. */
static bool is_balanced(int64_t blocks, int64_t threads) {
    return 5 * blocks >= 4 * whole_parts(blocks, threads);
}

/* Cuts the blocks further, towards `wanted` in all. Columns come first, since each cut across the
 * rows has the whole right operand read, and perhaps packed, once more. */
static void divide_blocks(const dense_kernels *k, blocking *s, int64_t wanted, int64_t threads) {
    const int64_t batch = batch_count(&s->of);
    const int64_t strips = parts_of(s->of.rows, k->tile_rows);
    const int64_t units = parts_of(s->of.columns, s->column_unit);
    const int64_t evenly = is_balanced(batch, threads) ? 1 : threads;
    if (s->rows_outermost)
        s->row_blocks = smaller(strips, whole_parts(s->row_blocks, evenly));

    s->column_blocks = larger(s->column_blocks, parts_of(wanted, batch * s->row_blocks));
    if (s->row_blocks % evenly != 0)
        s->column_blocks = whole_parts(s->column_blocks, evenly);
    s->column_blocks = smaller(units, s->column_blocks);
    while (s->row_blocks < strips &&
           !is_balanced(batch * s->row_blocks * s->column_blocks, threads))
        s->row_blocks++;
}

static void choose_blocks(const planning *plan, blocking *s) {
    const dense_kernels *k = plan->kernels->dense;
    const product *p = &s->of;
    const int64_t units = parts_of(p->columns, s->column_unit);
    s->row_blocks = parts_of(p->rows, k->block_rows);
    const int64_t block_rows = parts_of(p->rows, s->row_blocks);
    s->column_blocks = parts_of(units, larger(1, RESULT_FLOATS / (block_rows * s->column_unit)));

    /* Threads that divide the rows all read the right operand, but need not pass the left one and
     * the result between their caches, which costs about twice as much for each element. */
    s->rows_outermost = (double)p->depth * (double)p->columns <
                            2 * (double)p->rows * (double)(p->depth + p->columns) &&
                        p->rows > k->tile_rows;

    const double tile_cycles = (double)larger(smaller(p->rows, k->tile_rows), 2) *
                               (double)(p->depth + 8) * (double)s->width / (double)(2 * k->lanes);
    const int64_t tiles = batch_count(p) * tile_count(k, p->rows, p->columns);
    const int64_t wanted = plan_task_count(plan, tiles, tile_cycles);
    const int64_t threads = smaller(wanted, plan->threads);
    /* Small blocks let a thread that is held up hand on more of its share. But rows that are
     * streamed from memory should be cut as seldom as can be. */
    const double small = fmin(tile_cycles * (double)tiles / BLOCK_CYCLES, 16.0 * (double)threads);
    if (wanted > 1)
        divide_blocks(k, s, s->route == ROUTE_IN_PLACE ? threads : larger(wanted, (int64_t)small),
                      threads);
    s->blocks = batch_count(p) * s->row_blocks * s->column_blocks;
    s->tasks = wanted > 1 ? smaller(s->blocks, TASKS_PER_THREAD_MAX * threads) : 1;
}

void plan_product(planning *p, const product *what) {
    const dense_kernels *k = p->kernels->dense;
    blocking s = {.route = choose_route(k, what), .of = *what};
    choose_pieces(k, &s);
    choose_blocks(p, &s);

    if (s.route == ROUTE_PACKING || s.route == ROUTE_IN_PLACE) {
        int64_t floats = s.piece_depth * (s.piece_columns / k->tile_columns) * s.width;
        s.rows_at = (size_t)whole_parts(floats, LINE_FLOATS) * sizeof(float);
    }
    s.depths_at = s.rows_at;
    s.rest_at = s.rows_at;
    if (what->gathered) {
        s.depths_at += (size_t)whole_parts(k->block_rows, 8) * sizeof(int64_t);
        s.rest_at = s.depths_at + (size_t)whole_parts(s.piece_depth, 8) * sizeof(int64_t);
    }
    plan_phase(p, product_task, &s, sizeof s, s.tasks,
               s.rest_at + finishing_local_bytes(&what->finishing));
}
