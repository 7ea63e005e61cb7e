/* A product for each segment and head. A unit of work is one block of one result. Operands are read
 * in place where the tile can, and otherwise a block at a time through local memory. */
#include "cpu/dense.h"
#include "cpu/segments.h"
#include "cpu/weights.h"
#include "cpu/workload.h"

#include <inttypes.h>

enum { BLOCK_ROWS = 96, BLOCK_COLUMNS = 128, BLOCK_DEPTH = 192 };

/* Where a task keeps each block, in elements from the start of its local memory. */
enum {
    LEFT_AT = 0,
    RIGHT_AT = LEFT_AT + BLOCK_ROWS * BLOCK_DEPTH,
    PANELS_AT = RIGHT_AT + BLOCK_DEPTH * BLOCK_COLUMNS,
    RESULT_AT = PANELS_AT + BLOCK_DEPTH * BLOCK_COLUMNS,
    LOCAL_ELEMENTS = RESULT_AT + BLOCK_ROWS * BLOCK_COLUMNS
};

enum { LEFT, RIGHT, RESULT, MATRICES };
enum { ROWS, DEPTH, COLUMNS, EXTENTS };

/* The extents that each matrix has, once it is transposed. */
static const int extents_of[MATRICES][2] = {{ROWS, DEPTH}, {DEPTH, COLUMNS}, {ROWS, COLUMNS}};

typedef struct products {
    view matrices[MATRICES];
    bool transposed[MATRICES];
    view counts[EXTENTS]; /* of blocks, in each segment */
    int64_t block[EXTENTS];
    view starts; /* [segments, MATRICES] */
    workload load;
} products;

/* Element i along it lies i / run * outer + i % run * inner elements on. */
typedef struct side {
    int64_t run, inner, outer;
} side;

typedef struct matrix {
    char *data;
    dtype dtype;
    side rows, columns;
} matrix;

static bool is_even(side s) {
    return s.run == INT64_MAX;
}

static side side_of(int64_t count, int64_t run, int64_t inner, int64_t outer) {
    if (run == 1)
        return (side){INT64_MAX, count == 1 ? 1 : outer, 0};
    return (side){count == 1 || outer == run * inner ? INT64_MAX : run, inner, outer};
}

static int64_t side_offset(side s, int64_t i) {
    return is_even(s) ? i * s.inner : i / s.run * s.outer + i % s.run * s.inner;
}

/* Where the run that holds `i` ends, or `end` if that comes first. */
static int64_t run_end(side s, int64_t i, int64_t end) {
    return is_even(s) ? end : smaller_of(end, (i / s.run + 1) * s.run);
}

static void *element_at(const matrix *m, int64_t row, int64_t column) {
    const int64_t at = side_offset(m->rows, row) + side_offset(m->columns, column);
    return m->data + at * (int64_t)dtype_size(m->dtype);
}

static int64_t count_of(const products *job, const worker *w, int extent, int64_t segment) {
    return ((const int64_t *)view_data(w, &job->counts[extent]))[segment];
}

static int64_t extent_of(const products *job, const worker *w, int extent, int64_t segment) {
    return count_of(job, w, extent, segment) * job->block[extent];
}

static matrix find_matrix(const products *job, const worker *w, int which, int64_t segment,
                          int64_t head) {
    const layout *l = &job->matrices[which].layout;
    const bool transposed = job->transposed[which];
    const int64_t start = ((const int64_t *)view_data(w, &job->starts))[segment * MATRICES + which];
    const int64_t down = count_of(job, w, extents_of[which][transposed], segment);
    const int64_t across = count_of(job, w, extents_of[which][!transposed], segment);
    const side sides[] = {side_of(down, l->shape[2], l->strides[2], across * l->strides[0]),
                          side_of(across, l->shape[3], l->strides[3], l->strides[0])};
    return (matrix){
        view_element(w, &job->matrices[which], start * l->strides[0] + head * l->strides[1]),
        l->dtype, sides[transposed], sides[!transposed]};
}

/* Part of a matrix. */
typedef struct block {
    const matrix *of;
    item_range rows, columns;
} block;

static int64_t length_of(item_range range) {
    return range.end - range.first;
}

static bool has_rows(const matrix *m) {
    return is_even(m->rows) && is_even(m->columns) && m->columns.inner == 1;
}

static bool has_columns(const matrix *m) {
    return is_even(m->rows) && is_even(m->columns) && m->rows.inner == 1;
}

static tile local_tile(const worker *w, const block *b, int64_t at) {
    const dtype t = b->of->dtype;
    return (tile){(char *)w->local + at * (int64_t)dtype_size(t), length_of(b->columns), 1, t};
}

/* Copies the block to a dense tile, or from it. */
static void transfer(const worker *w, const block *b, tile dense, bool stores) {
    const matrix *m = b->of;
    for (int64_t row = b->rows.first; row < b->rows.end;) {
        const int64_t rows = run_end(m->rows, row, b->rows.end) - row;
        for (int64_t column = b->columns.first; column < b->columns.end;) {
            const int64_t columns = run_end(m->columns, column, b->columns.end) - column;
            const int64_t at = (row - b->rows.first) * dense.stride + column - b->columns.first;
            const tile far = {element_at(m, row, column), m->rows.inner, m->columns.inner,
                              m->dtype};
            tile near = dense;
            near.data = (char *)dense.data + at * (int64_t)dtype_size(m->dtype);
            const tile from = stores ? near : far;
            w->kernels->move(
                &(tile_job){OP_COPY, rows, columns, stores ? far : near, {from, from, from}});
            column += columns;
        }
        row += rows;
    }
}

static tile tile_in_place(const block *b) {
    const matrix *m = b->of;
    return (tile){element_at(m, b->rows.first, b->columns.first), m->rows.inner, m->columns.inner,
                  m->dtype};
}

/* The block with adjacent elements along its rows: where it lies, or else copied to `at`. */
static tile fetch_rows(const worker *w, const block *b, int64_t at) {
    if (has_rows(b->of))
        return tile_in_place(b);
    const tile copy = local_tile(w, b, at);
    transfer(w, b, copy, false);
    return copy;
}

static void multiply_floats(const worker *w, const block *left, const block *right, tile result) {
    const dense_kernels *k = w->kernels->dense;
    const tile a = fetch_rows(w, left, LEFT_AT);
    const bool by_columns = has_columns(right->of);
    const tile b = by_columns ? tile_in_place(right) : fetch_rows(w, right, RIGHT_AT);
    block_product call = {.rows = length_of(left->rows),
                          .columns = length_of(right->columns),
                          .depth = length_of(left->columns),
                          .a = a.data,
                          .a_stride = a.stride,
                          .b = b.data,
                          .b_stride = by_columns ? b.step : b.stride,
                          .panel_stride = k->tile_columns,
                          .c = result.data,
                          .c_stride = result.stride,
                          .accumulates = left->columns.first > 0};
    const bool few_rows = call.rows <= k->tile_rows;
    if (by_columns && !call.accumulates && call.depth >= k->lanes &&
        (few_rows || call.columns <= k->lanes / 2)) {
        k->dot(&call);
        return;
    }
    if (by_columns || !few_rows || call.columns % k->lanes != 0) {
        float *panels = (float *)w->local + PANELS_AT;
        call.b = panels;
        call.b_stride = panel_width(k, call.columns);
        call.panel_stride = call.depth * call.b_stride;
        k->pack(&(strided_matrix){b.data, call.depth, call.columns, b.stride, b.step}, panels,
                call.b_stride, call.panel_stride);
    }
    k->multiply(&call);
}

/* Adds to the result, in f64 or i64. */
static void multiply_words(const worker *w, const block *left, const block *right, tile result) {
    const dense_kernels *k = w->kernels->dense;
    add_rows_fn *add_rows = result.dtype == RUSH_F64 ? k->add_real_rows : k->add_integer_rows;
    const tile a = fetch_rows(w, left, LEFT_AT);
    const tile b = fetch_rows(w, right, RIGHT_AT);
    for (int64_t row = 0; row < length_of(left->rows); row++)
        add_rows((int64_t *)result.data + row * result.stride,
                 (const int64_t *)a.data + row * a.stride, b.data, b.stride,
                 length_of(left->columns), length_of(right->columns));
}

static item_range piece_of(int64_t total, int64_t size, int64_t index) {
    return (item_range){index * size, smaller_of(total, (index + 1) * size)};
}

static void run_unit(const products *job, int64_t segment, int64_t unit, const worker *w) {
    const int64_t rows = extent_of(job, w, ROWS, segment);
    const int64_t depth = extent_of(job, w, DEPTH, segment);
    const int64_t columns = extent_of(job, w, COLUMNS, segment);
    const int64_t heads = job->matrices[RESULT].layout.shape[1];
    const int64_t across = piece_count(columns, BLOCK_COLUMNS);
    const int64_t head = unit % heads;
    const matrix c = find_matrix(job, w, RESULT, segment, head);
    const block result = {&c, piece_of(rows, BLOCK_ROWS, unit / heads / across),
                          piece_of(columns, BLOCK_COLUMNS, unit / heads % across)};

    const tile sums = has_rows(&c) ? tile_in_place(&result) : local_tile(w, &result, RESULT_AT);
    const int64_t size = (int64_t)dtype_size(c.dtype);
    for (int64_t row = 0; (depth == 0 || c.dtype != RUSH_F32) && row < length_of(result.rows);
         row++)
        memset((char *)sums.data + row * sums.stride * size, 0,
               (size_t)(length_of(result.columns) * size));
    for (int64_t part = 0; part < piece_count(depth, BLOCK_DEPTH); part++) {
        const matrix a = find_matrix(job, w, LEFT, segment, head);
        const matrix b = find_matrix(job, w, RIGHT, segment, head);
        const block left = {&a, result.rows, piece_of(depth, BLOCK_DEPTH, part)};
        const block right = {&b, left.columns, result.columns};
        (c.dtype == RUSH_F32 ? multiply_floats : multiply_words)(w, &left, &right, sums);
    }
    if (!has_rows(&c))
        transfer(w, &result, sums, true);
}

static void products_task(const void *params, int64_t task, const worker *w) {
    const products *job = params;
    for (unit_walk walk = walk_units(w, &job->load, task); next_units(&walk);)
        for (int64_t unit = walk.units.first; unit < walk.units.end; unit++)
            run_unit(job, walk.segment, unit, w);
}

/* Moves each matrix's start past a segment. False if that leaves its rows. */
static bool pass_segment(const products *job, const worker *w, int64_t segment, int64_t *starts) {
    for (int which = 0; which < MATRICES; which++) {
        const int64_t down = count_of(job, w, extents_of[which][0], segment);
        const int64_t across = count_of(job, w, extents_of[which][1], segment);
        if (!add_pairs(&starts[which], down, across, job->matrices[which].layout.shape[0]))
            return false;
    }
    return true;
}

static void weigh_segment(const products *job, const worker *w, int64_t segment) {
    if (count_of(job, w, ROWS, segment) == 0 || count_of(job, w, COLUMNS, segment) == 0) {
        weigh_units(w, &job->load, segment, 0, 0);
        return;
    }
    const int64_t rows = extent_of(job, w, ROWS, segment);
    const int64_t columns = extent_of(job, w, COLUMNS, segment);
    const int64_t blocks = piece_count(rows, BLOCK_ROWS) * piece_count(columns, BLOCK_COLUMNS);
    const double cycles = (double)(rows + 4) * (double)(columns + 4) *
                          (double)(extent_of(job, w, DEPTH, segment) + 8) / 16;
    weigh_units(w, &job->load, segment, blocks * job->matrices[RESULT].layout.shape[1],
                200 + cycles / (double)blocks);
}

static void survey_task(const void *params, int64_t task, const worker *w) {
    (void)task;
    const products *job = params;
    int64_t *table = view_data(w, &job->starts);
    int64_t starts[MATRICES] = {0};
    for (int64_t segment = 0; segment < job->load.segments; segment++) {
        memcpy(table + segment * MATRICES, starts, sizeof starts);
        if (!pass_segment(job, w, segment, starts)) {
            worker_fail(w, RUSH_INDEX_ERROR,
                        "the sizes of segment %" PRId64 " are negative, or exceed the rows",
                        segment);
            return;
        }
        weigh_segment(job, w, segment);
    }
    for (int which = 0; which < MATRICES; which++) {
        const int64_t rows = job->matrices[which].layout.shape[0];
        if (starts[which] != rows) {
            worker_fail(w, RUSH_INDEX_ERROR, "the sizes make %" PRId64 " rows, not %" PRId64,
                        starts[which], rows);
            return;
        }
    }
}

void plan_segment_matmul(planning *p) {
    const step *s = p->step;
    const dtype t = compute_dtype(s->result.layout.dtype);
    products job = {.transposed = {s->attrs[PRODUCT_TRANSPOSE_A], s->attrs[PRODUCT_TRANSPOSE_B]}};
    for (int which = LEFT; which <= RIGHT; which++) {
        const view *x = &s->operands[which];
        job.matrices[which] = x->layout.dtype == t ? *x : plan_packed(p, x, t);
    }
    job.matrices[RESULT] = plan_result(p, t, NULL);
    for (int extent = 0; extent < EXTENTS; extent++)
        job.counts[extent] = plan_packed(p, &s->operands[2 + extent], RUSH_I64);
    job.block[ROWS] = s->result.layout.shape[2];
    job.block[DEPTH] = s->operands[LEFT].layout.shape[job.transposed[LEFT] ? 2 : 3];
    job.block[COLUMNS] = s->result.layout.shape[3];

    /* The count of multiplications, were all the segments alike. */
    const int64_t count = job.counts[ROWS].layout.shape[0];
    const double pieces = (double)larger_of(count, 1) * (double)s->result.layout.shape[1];
    const double work = sqrt((double)layout_count(&s->operands[LEFT].layout) *
                             (double)layout_count(&s->operands[RIGHT].layout) *
                             (double)layout_count(&s->result.layout) / pieces);
    job.load = plan_workload(p, count, 200 * pieces + work / (t == RUSH_F32 ? 8 : 2));
    job.starts = plan_scratch(p, RUSH_I64, 2, (int64_t[]){count + 1, MATRICES}, NULL);
    plan_phase(p, survey_task, &job, sizeof job, 1, 0);
    plan_phase(p, products_task, &job, sizeof job, job.load.tasks, LOCAL_ELEMENTS * dtype_size(t));
    plan_finish(p, &job.matrices[RESULT]);
}
