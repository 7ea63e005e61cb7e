/* Runs narrow products. A task computes blocks of the result from rounded rows, taking the weights
 * a piece at a time, and fetching the next piece while the tiles work on this one. */
#include "cpu/narrow_blocking.h"

typedef struct narrow_plan {
    narrow_blocking cut;
    const narrow_tile *tile;
    product of;
    dtype stored; /* what the right operand is */
    bool has_windows;
    windows windows;
    view rows, grids; /* of the whole batch, if they are rounded ahead */
    sharing rounders;
    size_t window_at, rows_at, grids_at, panels_at, scales_at, rest_at; /* in local memory */
} narrow_plan;

typedef struct narrow_block {
    int64_t index, matrix;
    item_range rows, columns;
    const char *b;                     /* the weights of its place in the batch */
    float *c;                          /* its first element */
    int64_t finish_row, finish_column; /* where that is in the finishing's matrix */
} narrow_block;

typedef struct rounded_rows {
    char *data;
    int64_t stride; /* in bytes */
    row_grid *grids;
} rounded_rows;

/* Some steps of some columns of the weights. */
typedef struct narrow_piece {
    const char *matrix;
    int64_t first, steps, column, columns;
} narrow_piece;

static void *local_part(const worker *w, size_t at) {
    return (char *)w->local + at;
}

/* ---- The left operand. */

static void round_rows(const narrow_plan *s, const worker *w, int64_t matrix, item_range rows,
                       rounded_rows to) {
    const product *p = &s->of;
    const float *a = place_to_read(w, &p->a) + batch_position(p, matrix).a;
    float *window = local_part(w, s->window_at);
    for (int64_t i = 0; i < rows.end - rows.first; i++) {
        if (s->has_windows)
            gather_window(&s->windows, w, rows.first + i, window);
        const float *row = s->has_windows ? window : a + (rows.first + i) * p->a_stride;
        to.grids[i] = w->kernels->narrow->round_row(s->cut.form, to.data + i * to.stride, row,
                                                    p->depth, s->cut.steps * step_depth(s->tile));
    }
}

/* `row` counts over the whole batch. */
static rounded_rows rows_rounded_ahead(const narrow_plan *s, const worker *w, int64_t row) {
    return (rounded_rows){(char *)view_data(w, &s->rows) + row * s->cut.row_bytes, s->cut.row_bytes,
                          (row_grid *)view_data(w, &s->grids) + row};
}

static void rounding_task(const void *params, int64_t task, const worker *w) {
    const narrow_plan *s = params;
    const item_range share = share_of(s->rounders, task);
    for (int64_t row = share.first; row < share.end;) {
        const int64_t first = row % s->of.rows;
        const int64_t count = smaller_of(share.end - row, s->of.rows - first);
        round_rows(s, w, row / s->of.rows, (item_range){first, first + count},
                   rows_rounded_ahead(s, w, row));
        row += count;
    }
}

/* `held` numbers the block of rows that lies rounded in local memory. */
static rounded_rows supply_rows(const narrow_plan *s, const worker *w, const narrow_block *b,
                                int64_t *held) {
    const product *p = &s->of;
    if (s->cut.rounding == ROUND_AHEAD)
        return rows_rounded_ahead(s, w, b->matrix * p->rows + b->rows.first);
    if (s->cut.rounding == ROUND_NOTHING) {
        const float *a = place_to_read(w, &p->a) + batch_position(p, b->matrix).a;
        return (rounded_rows){(char *)(a + b->rows.first * p->a_stride),
                              p->a_stride * (int64_t)sizeof(float), NULL};
    }
    const rounded_rows own = {local_part(w, s->rows_at), s->cut.row_bytes,
                              local_part(w, s->grids_at)};
    if (*held != b->index / s->cut.column_blocks)
        round_rows(s, w, b->matrix, b->rows, own);
    *held = b->index / s->cut.column_blocks;
    return own;
}

/* ---- Blocks and pieces. */

/* Share `index` of `count`, cut at multiples of `unit`. */
static item_range share_in_units(int64_t count, int64_t unit, int64_t shares, int64_t index) {
    const item_range units = share_of((sharing){piece_count(count, unit), shares}, index);
    return (item_range){units.first * unit, smaller_of(count, units.end * unit)};
}

static narrow_block block_at(const narrow_plan *s, const worker *w, int64_t index) {
    const product *p = &s->of;
    const narrow_blocking *cut = &s->cut;
    const int64_t line = index / cut->column_blocks;
    narrow_block b = {
        .index = index,
        .matrix = line / cut->row_blocks,
        .rows = share_in_units(p->rows, s->tile->rows, cut->row_blocks, line % cut->row_blocks),
        .columns = share_in_units(p->columns, cut->piece_columns, cut->column_blocks,
                                  index % cut->column_blocks)};
    const batch_offsets at = batch_position(p, b.matrix);
    const int64_t offset = at.c + b.rows.first * p->c_stride + b.columns.first;
    b.b = (const char *)place_to_read(w, &p->b) + at.b * (int64_t)dtype_size(s->stored);
    b.c = place_to_write(w, &p->c) + offset;
    b.finish_row = offset / p->c_stride;
    b.finish_column = offset % p->c_stride;
    return b;
}

static narrow_piece piece_of(const narrow_plan *s, const narrow_block *b, int64_t first,
                             int64_t column) {
    return (narrow_piece){.matrix = b->b,
                          .first = first,
                          .steps = smaller_of(s->cut.piece_steps, s->cut.steps - first),
                          .column = column,
                          .columns = smaller_of(s->cut.piece_columns, b->columns.end - column)};
}

static const uint32_t *packed_steps(const narrow_plan *s, const narrow_piece *p) {
    const narrow_tile *t = s->tile;
    return (const uint32_t *)p->matrix + p->column / t->columns * panel_words(t, s->cut.steps) +
           p->first * t->columns;
}

static narrow_matrix plain_weights(const narrow_plan *s, const narrow_piece *p) {
    const weight_layout *l = &s->of.b_layout;
    const int64_t unit = step_depth(s->tile);
    const int64_t offset = p->first * unit * l->channel_stride + p->column * l->column_stride;
    return (narrow_matrix){.dtype = s->stored,
                           .data = p->matrix + offset * (int64_t)dtype_size(s->stored),
                           .depth = smaller_of(p->steps * unit, s->of.depth - p->first * unit),
                           .columns = p->columns,
                           .depth_stride = l->channel_stride,
                           .column_stride = l->column_stride};
}

/* The memory that holds a piece, or none if it is too scattered to fetch ahead. */
static lookahead memory_of(const narrow_plan *s, const narrow_piece *p) {
    if (s->of.packed)
        return (lookahead){.run = (const char *)packed_steps(s, p),
                           .run_bytes = p->steps * s->tile->columns * WORD_BYTES,
                           .runs = 1};
    const narrow_matrix m = plain_weights(s, p);
    const int64_t size = (int64_t)dtype_size(m.dtype);
    const bool by_columns = m.depth_stride == 1;
    if (!by_columns && m.column_stride != 1)
        return (lookahead){0};
    return (lookahead){.run = m.data,
                       .run_bytes = (by_columns ? m.depth : m.columns) * size +
                                    (int64_t)((uintptr_t)m.data % LINE_BYTES),
                       .stride = (by_columns ? m.column_stride : m.depth_stride) * size,
                       .runs = by_columns ? m.columns : m.depth};
}

static lookahead first_piece(const narrow_plan *s, const worker *w, int64_t index) {
    const narrow_block b = block_at(s, w, index);
    const narrow_piece first = piece_of(s, &b, 0, b.columns.first);
    return memory_of(s, &first);
}

static item_range blocks_of(const narrow_plan *s, int64_t task) {
    return share_of((sharing){s->cut.blocks, s->cut.tasks}, task);
}

static lookahead narrow_opening(const void *params, int64_t task, const worker *w) {
    return first_piece(params, w, blocks_of(params, task).first);
}

/* The piece after `now`: in its block; or in the next, which this thread most likely runs; or,
 * after its share, in the next layer. */
static lookahead piece_after(const narrow_plan *s, const worker *w, const narrow_block *b,
                             const narrow_piece *now) {
    const bool ends_row = now->column + now->columns == b->columns.end;
    if (!ends_row || now->first + now->steps < s->cut.steps) {
        const narrow_piece next = ends_row
                                      ? piece_of(s, b, now->first + now->steps, b->columns.first)
                                      : piece_of(s, b, now->first, now->column + now->columns);
        return memory_of(s, &next);
    }
    if (w->ends_share && b->index + 1 == blocks_of(s, w->task).end)
        return next_opening(w);
    return first_piece(s, w, b->index + 1);
}

/* Spreads the fetching of the next piece over the packing of this one, and its tiles. */
static lookahead look_past(const narrow_plan *s, const worker *w, const narrow_block *b,
                           const narrow_piece *now) {
    if (!s->cut.looks_ahead)
        return (lookahead){0};
    lookahead ahead = piece_after(s, w, b, now);
    const int64_t tiles = piece_count(b->rows.end - b->rows.first, s->tile->rows) *
                          piece_count(now->columns, s->tile->columns);
    const int64_t strips =
        s->of.packed ? 0 : now->columns / w->kernels->lanes * (s->stored == RUSH_F32 ? 2 : 1);
    const int64_t pauses = (tiles + strips) * piece_count(now->steps, FETCH_STEPS);
    ahead.lines = piece_count(ahead.runs * piece_count(ahead.run_bytes, LINE_BYTES), pauses);
    return ahead;
}

/* ---- Multiplying. */

/* Constant scales join a bias in one rounding, so these do too, or else are given back. The next
 * layer would turn a difference in the last bit into one of a whole level. */
static const float *join_scales(finish *terms, const float *scales) {
    if (!terms->bias || terms->scale)
        return scales;
    terms->scale = scales;
    terms->shift = terms->bias;
    terms->bias = NULL;
    return NULL;
}

static void multiply_by_piece(const narrow_plan *s, const worker *w, const narrow_block *b,
                              const narrow_piece *p, rounded_rows left) {
    const narrow_tile *t = s->tile;
    const narrow_kernels *k = w->kernels->narrow;
    uint32_t *panel = local_part(w, s->panels_at);
    const bool quantises = t->dtype == RUSH_I8 && s->stored == RUSH_F32;
    float *scales = quantises ? local_part(w, s->scales_at) : NULL;
    lookahead ahead = look_past(s, w, b, p);
    if (!s->of.packed)
        k->pack(&(packing){t, plain_weights(s, p), panel, p->steps, scales, &ahead});
    finish terms = {0};
    panel_product call = {.rows = b->rows.end - b->rows.first,
                          .steps = p->steps,
                          .a = left.data + p->first * step_depth(t) * row_element_bytes(t->left),
                          .a_stride = left.stride,
                          .grids = left.grids,
                          .c_stride = s->of.c_stride,
                          .accumulates = p->first > 0,
                          .is_last = p->first + p->steps == s->cut.steps,
                          .ahead = &ahead};
    for (int64_t j = 0; j < p->columns; j += t->columns) {
        const int64_t column = p->column - b->columns.first + j;
        if (!s->of.packed)
            k->sum_columns(t, panel, p->steps);
        call.panel = s->of.packed ? packed_steps(s, p) : panel;
        if (!s->of.packed || call.is_last)
            call.column_sums = call.panel + p->steps * t->columns;
        if (call.is_last && s->of.finishing.in_registers) {
            terms = finishing_terms(&s->of.finishing, w, b->finish_row, b->finish_column + column);
            call.finish = &terms;
        }
        if (scales)
            call.column_scales = join_scales(&terms, scales + j);
        call.columns = smaller_of(t->columns, p->columns - j);
        call.c = b->c + column;
        t->multiply(&call);
        if (!s->of.packed)
            panel += panel_words(t, p->steps);
    }
}

static void multiply_in_place(const narrow_plan *s, const worker *w, const narrow_block *b,
                              rounded_rows left) {
    const narrow_piece all = {b->b, 0, s->cut.steps, b->columns.first,
                              b->columns.end - b->columns.first};
    const few_rows call = {.rows = b->rows.end - b->rows.first,
                           .a = (const float *)left.data,
                           .a_stride = left.stride / (int64_t)sizeof(float),
                           .b = plain_weights(s, &all),
                           .c = b->c,
                           .c_stride = s->of.c_stride};
    const narrow_kernels *k = w->kernels->narrow;
    (s->cut.route == NARROW_BY_COLUMNS ? k->by_columns : k->by_rows)(&call);
    if (s->of.finishing.in_registers) {
        const finish terms = finishing_terms(&s->of.finishing, w, b->finish_row, b->finish_column);
        w->kernels->dense->finish(&terms, call.c, call.c_stride, call.rows, all.columns);
    }
}

static void multiply_by_pieces(const narrow_plan *s, const worker *w, const narrow_block *b,
                               rounded_rows left) {
    for (int64_t first = 0; first < s->cut.steps; first += s->cut.piece_steps) {
        for (int64_t j = b->columns.first; j < b->columns.end; j += s->cut.piece_columns) {
            const narrow_piece now = piece_of(s, b, first, j);
            multiply_by_piece(s, w, b, &now, left);
        }
    }
}

static void narrow_task(const void *params, int64_t task, const worker *w) {
    const narrow_plan *s = params;
    const bool uses_tile = s->cut.route == NARROW_PACKED || s->cut.route == NARROW_PACKING;
    int64_t *held = w->local;
    if (!w->follows)
        *held = -1;
    if (uses_tile && s->tile->begin)
        s->tile->begin();
    const item_range blocks = blocks_of(s, task);
    for (int64_t i = blocks.first; i < blocks.end; i++) {
        const narrow_block b = block_at(s, w, i);
        (uses_tile ? multiply_by_pieces : multiply_in_place)(s, w, &b, supply_rows(s, w, &b, held));
        finishing_rest(&s->of.finishing, w, local_part(w, s->rest_at), b.c, s->of.c_stride,
                       b.finish_row, b.rows.end - b.rows.first, b.finish_column,
                       b.columns.end - b.columns.first);
    }
    if (uses_tile && s->tile->end)
        s->tile->end();
}

/* Gives the start of so many more bytes of local memory. */
static size_t reserve(size_t *total, int64_t bytes) {
    const size_t start = *total;
    *total += (size_t)round_up(bytes, MEMORY_ALIGNMENT);
    return start;
}

static void plan_rounding(planning *p, narrow_plan *s, size_t local_bytes) {
    const int64_t rows = batch_count(&s->of) * s->of.rows;
    s->rows =
        plan_scratch(p, RUSH_U8, 2, (int64_t[]){rows + s->tile->row_unit, s->cut.row_bytes}, NULL);
    s->grids = plan_scratch(p, RUSH_U8, 2, (int64_t[]){rows, sizeof(row_grid)}, NULL);
    s->rounders = plan_sharing(p, rows, 4.0 * (double)s->of.depth / p->kernels->lanes);
    plan_phase(p, rounding_task, s, sizeof *s, s->rounders.tasks, local_bytes);
}

void plan_narrow_product(planning *p, const narrow_product *what) {
    const product *of = &what->of;
    const narrow_tile *t = what->tile;
    narrow_plan s = {.cut = choose_narrow_blocking(p, what),
                     .tile = t,
                     .of = *of,
                     .stored = what->narrows ? RUSH_F32 : t->dtype,
                     .has_windows = what->has_windows,
                     .windows = what->windows};
    size_t local = 0;
    reserve(&local, sizeof(int64_t));
    if (s.has_windows)
        s.window_at = reserve(&local, of->depth * (int64_t)sizeof(float));
    if (s.cut.rounding == ROUND_AHEAD)
        plan_rounding(p, &s, local);
    if (s.cut.rounding == ROUND_BY_BLOCK) {
        const int64_t strips = piece_count(piece_count(of->rows, t->rows), s.cut.row_blocks);
        const int64_t most = smaller_of(strips * t->rows, round_up(of->rows, t->row_unit));
        s.rows_at = reserve(&local, most * s.cut.row_bytes);
        s.grids_at = reserve(&local, most * (int64_t)sizeof(row_grid));
    }
    if (s.cut.route == NARROW_PACKING)
        s.panels_at = reserve(&local, s.cut.piece_columns / t->columns *
                                          panel_words(t, s.cut.piece_steps) * WORD_BYTES);
    s.scales_at = reserve(&local, s.cut.piece_columns * (int64_t)sizeof(float));
    s.rest_at = reserve(&local, (int64_t)finishing_local_bytes(&of->finishing));
    plan_phase(p, narrow_task, &s, sizeof s, s.cut.tasks, local);
    if (s.cut.looks_ahead)
        plan_opening(p, narrow_opening);
}
