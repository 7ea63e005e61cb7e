/* Runs matrix products. A task computes blocks of the result, taking the right operand a piece at a
 * time, and fetching the next piece while the tiles work on this one. */
#include "cpu/blocking.h"
#include "cpu/zero_rows.h"

/* Lines fetched in one burst, few enough that they do not fill the queue of misses; and the fewest
 * steps between two bursts. */
enum { PAUSE_LINES = 4, PAUSE_STEPS = 8, PACED_STEPS_MIN = 16 };

typedef struct product_plan {
    blocking cut;
    size_t panels_at, next_panels_at, left_at, live_at, rows_at, depths_at,
        rest_at;         /* in local memory */
    int64_t left_stride; /* of the copy of a transposed left operand */
    product of;
} product_plan;

typedef struct block {
    int64_t index;
    int64_t row, rows, column, columns;
    const float *a, *b;                /* the matrices of its place in the batch */
    float *c;                          /* its first element */
    int64_t finish_row, finish_column; /* where that is in the finishing's matrix */

    /* Where zeros are left out: which of its rows remain, or which of the current depth. */
    live_rows live_rows, live_depth;
} block;

/* What a thread carries from one piece to the next, even from one task to the next. It opens the
 * local memory. */
typedef struct progress {
    float *panels, *next_panels; /* two places for packed pieces, which take turns */
    int64_t rows_ready;          /* of the next piece, packed ahead */
    strided_matrix scanned;      /* the latest part of the left operand to be searched for zeros */
    live_rows live;              /* what that found */
    int64_t turned;              /* how many of those steps, or of all, lie turned in cache */
} progress;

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
    const int64_t lines = ahead->runs * piece_count(ahead->run_bytes, LINE_BYTES);
    const int64_t each = larger_of(1, piece_count(lines, larger_of(1, tiles)));
    const int64_t pauses = larger_of(1, smaller_of(each / PAUSE_LINES, depth / PAUSE_STEPS));
    ahead->lines = piece_count(each, pauses);
    if (ahead->panels)
        ahead->lines = piece_count(ahead->runs, larger_of(1, tiles) * pauses);
    ahead->steps = larger_of(1, depth / pauses / PAUSE_STEPS) * PAUSE_STEPS;
}

void pace_tiles(const dense_kernels *k, lookahead *ahead, int64_t tiles, int64_t depth) {
    pace_lookahead(ahead, tiles, depth);
    if (ahead->panels || ahead->runs == 0)
        return;
    const int64_t pace = piece_count(ahead->runs * ahead->run_bytes, larger_of(tiles * depth, 1));
    if (pace > k->tile_columns || ahead->run_bytes < PACED_STEPS_MIN * pace)
        return;
    ahead->pace = pace;
    if (ahead->stride > 0 && ahead->stride <= ahead->run_bytes) {
        ahead->run_bytes += (ahead->runs - 1) * ahead->stride;
        ahead->runs = 1;
    }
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
        runs = piece_count(p->columns, width);
        run = p->depth * width;
        stride = of->depth * width;
    } else if (l->taps == 1) {
        start += p->column * l->column_stride + p->first * l->channel_stride;
        bool by_rows = l->column_stride == 1;
        if (by_rows || l->channel_stride == 1)
            runs = by_rows ? p->depth : p->columns;
        run = by_rows ? p->columns : p->depth;
        stride = by_rows ? l->channel_stride : l->column_stride;
    } else if (l->tap_stride == -1 && l->column_stride == l->taps) { /* flipped windows */
        start += p->column * l->taps + p->first / l->taps * l->channel_stride - (l->taps - 1);
        runs = p->depth / l->taps;
        run = p->columns * l->taps;
        stride = l->channel_stride;
    }
    return lookahead_of(start, runs, run, stride);
}

static void *local_at(const worker *w, size_t at) {
    return (char *)w->local + at;
}

/* The start of share `index` when `count` is cut into `shares` at multiples of `unit`. */
static int64_t cut_at(int64_t count, int64_t unit, int64_t shares, int64_t index) {
    return smaller_of(count, share_start(piece_count(count, unit), shares, index) * unit);
}

static block find_block(const product_plan *s, const worker *w, int64_t index) {
    const product *p = &s->of;
    const blocking *cut = &s->cut;
    block b = {.index = index,
               .rows = p->rows,
               .columns = p->columns,
               .a = place_to_read(w, &p->a),
               .b = place_to_read(w, &p->b),
               .c = place_to_write(w, &p->c)};
    if (cut->blocks == 1)
        return b;

    const int64_t each = cut->row_blocks * cut->column_blocks;
    const int64_t within = index % each;
    int64_t i = cut->rows_outermost ? within / cut->column_blocks : within % cut->row_blocks;
    int64_t j = cut->rows_outermost ? within % cut->column_blocks : within / cut->row_blocks;
    b.row = cut_at(p->rows, cut->row_unit, cut->row_blocks, i);
    b.rows = cut_at(p->rows, cut->row_unit, cut->row_blocks, i + 1) - b.row;
    b.column = cut_at(p->columns, cut->column_unit, cut->column_blocks, j);
    b.columns = cut_at(p->columns, cut->column_unit, cut->column_blocks, j + 1) - b.column;

    const batch_offsets at = batch_position(p, index / each);
    const int64_t c_offset = at.c + b.row * p->c_stride + b.column;
    b.a += at.a;
    b.b += at.b;
    b.c += c_offset;
    b.finish_row = c_offset / p->c_stride;
    b.finish_column = c_offset % p->c_stride;
    return b;
}

static piece piece_at(const product_plan *s, const block *b, int64_t first, int64_t column) {
    return (piece){.matrix = b->b,
                   .first = first,
                   .depth = smaller_of(s->cut.piece_depth, s->of.depth - first),
                   .column = column,
                   .columns = smaller_of(s->cut.piece_columns, b->column + b->columns - column)};
}

static lookahead product_opening(const void *params, int64_t number, const worker *w) {
    const product_plan *s = params;
    const block b = find_block(s, w, share_start(s->cut.blocks, s->cut.tasks, number));
    const piece first = piece_at(s, &b, 0, b.column);
    return piece_memory(&s->of, s->cut.width, &first);
}

/* What the tiles of a piece do for the one after it: in its block; or in the next block, which this
 * thread most likely runs even if it is another task's; or, after its share, in the next layer. */
static lookahead look_past(const product_plan *s, const worker *w, const block *b, const piece *now,
                           const progress *task) {
    const dense_kernels *k = w->kernels->dense;
    piece next = {0};
    if (now->column + now->columns < b->column + b->columns) {
        next = piece_at(s, b, now->first, now->column + now->columns);
    } else if (now->first + now->depth < s->of.depth) {
        next = piece_at(s, b, now->first + now->depth, b->column);
    } else if (!w->ends_share ||
               b->index + 1 < share_start(s->cut.blocks, s->cut.tasks, w->task + 1)) {
        const block following = find_block(s, w, b->index + 1);
        next = piece_at(s, &following, 0, following.column);
    }
    lookahead ahead = next.matrix ? piece_memory(&s->of, s->cut.width, &next) : next_opening(w);
    if (s->cut.packs_ahead && next.columns == k->wide_columns) {
        ahead.panels = task->next_panels;
        ahead.panel_stride = next.depth * s->cut.width;
    }
    const int64_t strips = piece_count(b->rows, s->cut.row_unit);
    pace_tiles(k, &ahead, strips * piece_count(now->columns, k->tile_columns), now->depth);
    return ahead;
}

/* A piece of a row-major right operand. */
static strided_matrix right_rows(const product *of, const piece *p) {
    const int64_t stride = of->b_layout.channel_stride;
    return (strided_matrix){p->matrix + p->first * stride + p->column, p->depth, p->columns, stride,
                            1};
}

/* Packs as much of a piece as was not packed ahead. */
static const float *finish_packing(const product_plan *s, const dense_kernels *k, const piece *p,
                                   progress *task) {
    const int64_t width = s->cut.width;
    if (task->rows_ready == 0) {
        pack_piece(k, &s->of, width, p, task->panels);
        return task->panels;
    }
    float *panels = task->next_panels;
    task->next_panels = task->panels;
    task->panels = panels;
    if (task->rows_ready < p->depth) {
        strided_matrix rest = right_rows(&s->of, p);
        rest.data += task->rows_ready * rest.depth_stride;
        rest.depth -= task->rows_ready;
        k->pack(&rest, panels + task->rows_ready * width, width, p->depth * width);
    }
    return panels;
}

/* Points the call at a piece. */
static void supply_piece(const product_plan *s, const dense_kernels *k, const piece *p,
                         progress *task, block_product *call) {
    const int64_t width = s->cut.width;
    call->b_stride = width;
    if (s->cut.route == ROUTE_PACKED) {
        call->b = packed_piece(&s->of, width, p);
        call->panel_stride = s->of.depth * width;
    } else if (s->cut.route == ROUTE_IN_PLACE && p->columns % k->lanes == 0) {
        call->b_stride = s->of.b_layout.channel_stride;
        call->b = p->matrix + p->column + p->first * call->b_stride;
        call->panel_stride = width;
    } else {
        call->b = finish_packing(s, k, p, task);
        call->panel_stride = p->depth * width;
    }
}

/* Points the call at those rows of a piece that meet no zeros. */
static void supply_live_rows(const product_plan *s, const dense_kernels *k, const piece *p,
                             live_rows live, progress *task, block_product *call) {
    const strided_matrix whole = right_rows(&s->of, p);
    call->b = task->panels;
    call->b_stride = s->cut.width;
    call->panel_stride = live.count * s->cut.width;
    for (int64_t at = 0; at < live.count;) {
        const strided_matrix run = live_run(&whole, live, at);
        k->pack(&run, task->panels + at * call->b_stride, call->b_stride, call->panel_stride);
        at += run.depth;
    }
}

/* `call` comes with its left operand. */
static void multiply_piece(const product_plan *s, const worker *w, const block *b, const piece *p,
                           progress *task, block_product call) {
    const dense_kernels *k = w->kernels->dense;
    lookahead ahead = {0};
    if (b->live_depth.indices) {
        supply_live_rows(s, k, p, b->live_depth, task, &call);
    } else {
        supply_piece(s, k, p, task, &call);
        if (s->cut.looks_ahead)
            ahead = look_past(s, w, b, p, task);
    }
    const int64_t runs_ahead = ahead.runs;
    call.ahead = &ahead;

    finish terms;
    const bool finishes =
        s->of.finishing.in_registers && p->first + p->depth == s->of.depth && !b->live_rows.indices;
    call.finish = finishes ? &terms : NULL;
    for (int64_t j = 0; j < p->columns; j += s->cut.near_columns) {
        const int64_t column = p->column - b->column + j;
        if (finishes)
            terms = finishing_terms(&s->of.finishing, w, b->finish_row, b->finish_column + column);
        call.columns = smaller_of(s->cut.near_columns, p->columns - j);
        call.c = b->c + column;
        k->multiply(&call);
        call.b += s->cut.near_columns / k->tile_columns * call.panel_stride;
    }
    task->rows_ready = ahead.panels ? runs_ahead - ahead.runs : 0;
}

/* Blocks that lie side by side have the same part of the left operand, so one search serves all. */
static live_rows scan_left(const product_plan *s, const worker *w, const strided_matrix *part,
                           progress *task) {
    if (part->data != task->scanned.data || part->depth != task->scanned.depth ||
        part->columns != task->scanned.columns) {
        task->scanned = *part;
        task->live = s->cut.skips_zeros
                         ? find_live_rows(w->kernels->dense, part, local_at(w, s->live_at))
                         : (live_rows){.count = part->depth};
        task->turned = 0;
    }
    return task->live;
}

/* The tile wants rows, and the columns of a large matrix would share too few sets of the cache. So
 * a block's part of a transposed left operand is turned in cache, once for all its columns. Where
 * all its rows have zeros, that step of the depth is left out. */
static void turn_left(const product_plan *s, const worker *w, block *b, int64_t first,
                      progress *task, block_product *call) {
    const dense_kernels *k = w->kernels->dense;
    const strided_matrix part = {b->a + first * s->of.a_stride + b->row, call->depth, b->rows,
                                 s->of.a_stride, 1};
    float *rows = local_at(w, s->left_at);
    call->a = rows;
    call->a_stride = s->left_stride;
    const live_rows all = {.count = part.depth};
    const live_rows live = scan_left(s, w, &part, task);
    const strided_matrix right =
        right_rows(&s->of, &(piece){b->b, first, part.depth, b->column, b->columns});
    b->live_depth = live.indices && others_are_finite(k, &right, live) ? live : all;
    call->depth = b->live_depth.count;
    if (task->turned == call->depth)
        return;
    for (int64_t at = 0; at < call->depth;) {
        const strided_matrix run = live_run(&part, b->live_depth, at);
        k->turn(&run, rows + at, s->left_stride);
        at += run.depth;
    }
    task->turned = call->depth;
}

static void multiply_block(const product_plan *s, const worker *w, block b, progress *task) {
    const product *p = &s->of;
    int64_t *row_offsets = local_at(w, s->rows_at);
    int64_t *depth_offsets = local_at(w, s->depths_at);
    block_product call = {.rows = b.rows,
                          .a = b.a,
                          .a_stride = p->a_stride,
                          .c_stride = p->c_stride,
                          .fetches_result = b.rows > w->kernels->dense->tile_rows};
    /* Where the last piece starts, if they are taken backwards. */
    const int64_t last = s->cut.swings && w->is_odd
                             ? round_up(b.columns, s->cut.piece_columns) - s->cut.piece_columns
                             : -1;
    const nest *window = p->gathered ? &p->window : &(nest){{1, 1, p->depth}, {0, 0, 1}};
    if (p->gathered)
        nest_offsets(&p->pixels, b.row, b.rows, row_offsets);
    for (int64_t i = 0; b.live_rows.indices && i < b.rows; i++)
        row_offsets[i] = (b.row + b.live_rows.indices[i]) * p->a_stride;
    if (p->gathered || b.live_rows.indices) {
        call.row_offsets = row_offsets;
        call.depth_offsets = depth_offsets;
    }
    for (int64_t first = 0; first == 0 || first < p->depth; first += s->cut.piece_depth) {
        call.depth = smaller_of(s->cut.piece_depth, p->depth - first);
        call.accumulates = first > 0;
        if (call.row_offsets)
            nest_offsets(window, first, call.depth, depth_offsets);
        else if (p->transposed)
            turn_left(s, w, &b, first, task, &call);
        else
            call.a = b.a + b.row * p->a_stride + first;
        for (int64_t j = 0; j < b.columns; j += s->cut.piece_columns) {
            const piece now = piece_at(s, &b, first, b.column + (last < 0 ? j : last - j));
            multiply_piece(s, w, &b, &now, task, call);
        }
    }
}

/* All rows of zeros give the same sums, NaN included, so one is multiplied and the rest copy it.
 * Returns false, having done nothing, if there are too few. */
static bool multiply_live_rows(const product_plan *s, const worker *w, const block *b,
                               progress *task) {
    const dense_kernels *k = w->kernels->dense;
    const product *p = &s->of;
    if (!s->cut.skips_zeros || p->transposed)
        return false;
    const strided_matrix left = {b->a + b->row * p->a_stride, b->rows, p->depth, p->a_stride, 1};
    block fewer = *b;
    fewer.live_rows = scan_left(s, w, &left, task);
    if (!fewer.live_rows.indices)
        return false;
    fewer.rows = fewer.live_rows.count;
    multiply_block(s, w, fewer, task);
    spread_live_rows(fewer.live_rows, b->c, p->c_stride, b->rows, b->columns);
    if (p->finishing.in_registers) {
        const finish terms = finishing_terms(&p->finishing, w, b->finish_row, b->finish_column);
        k->finish(&terms, b->c, p->c_stride, b->rows, b->columns);
    }
    return true;
}

static void dot_block(const product *p, const worker *w, const block *b) {
    const finish terms = finishing_terms(&p->finishing, w, b->finish_row, b->finish_column);
    const block_product call = {.rows = b->rows,
                                .columns = b->columns,
                                .depth = p->depth,
                                .a = b->a + b->row * p->a_stride,
                                .a_stride = p->a_stride,
                                .b = b->b + b->column * p->b_layout.column_stride,
                                .b_stride = p->b_layout.column_stride,
                                .c = b->c,
                                .c_stride = p->c_stride,
                                .finish = p->finishing.in_registers ? &terms : NULL};
    w->kernels->dense->dot(&call);
}

static void product_task(const void *params, int64_t number, const worker *w) {
    const product_plan *s = params;
    const blocking *cut = &s->cut;
    progress *task = w->local;
    if (!w->follows)
        *task = (progress){.panels = local_at(w, s->panels_at),
                           .next_panels = local_at(w, s->next_panels_at)};
    const int64_t end = share_start(cut->blocks, cut->tasks, number + 1);
    for (int64_t i = share_start(cut->blocks, cut->tasks, number); i < end; i++) {
        const block b = find_block(s, w, i);
        if (cut->route == ROUTE_DOT)
            dot_block(&s->of, w, &b);
        else if (!multiply_live_rows(s, w, &b, task))
            multiply_block(s, w, b, task);
        finishing_rest(&s->of.finishing, w, local_at(w, s->rest_at), b.c, s->of.c_stride,
                       b.finish_row, b.rows, b.finish_column, b.columns);
    }
}

static size_t aligned_bytes(int64_t count, size_t size) {
    return (size_t)round_up(count * (int64_t)size, MEMORY_ALIGNMENT);
}

void plan_product(planning *p, const product *what) {
    const dense_kernels *k = p->kernels->dense;
    product_plan s = {.cut = choose_blocking(p, what), .of = *what};
    s.left_at = s.panels_at = aligned_bytes(1, sizeof(progress));
    if (s.cut.route == ROUTE_PACKING || s.cut.route == ROUTE_IN_PLACE) {
        int64_t floats = s.cut.piece_depth * (s.cut.piece_columns / k->tile_columns) * s.cut.width;
        const size_t bytes = aligned_bytes(floats, sizeof(float));
        s.next_panels_at = s.panels_at + (s.cut.packs_ahead ? bytes : 0);
        s.left_at = s.next_panels_at + bytes;
    }
    s.live_at = s.left_at;
    const int64_t block_rows =
        piece_count(piece_count(what->rows, s.cut.row_unit), s.cut.row_blocks) * s.cut.row_unit;
    if (what->transposed) {
        s.left_stride = spread_stride(s.cut.piece_depth);
        s.live_at += aligned_bytes(block_rows * s.left_stride, sizeof(float));
    }
    const bool lists = what->gathered || s.cut.skips_zeros;
    const size_t list_bytes =
        lists ? aligned_bytes(larger_of(block_rows, s.cut.piece_depth), sizeof(int64_t)) : 0;
    s.rows_at = s.live_at + list_bytes;
    s.depths_at = s.rows_at + list_bytes;
    s.rest_at = s.depths_at + list_bytes;
    plan_phase(p, product_task, &s, sizeof s, s.cut.tasks,
               s.rest_at + finishing_local_bytes(&what->finishing));
    if (s.cut.looks_ahead)
        plan_opening(p, product_opening);
}
