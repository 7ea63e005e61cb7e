/* Runs chains, tile by tile: as phases of their own, or as the epilogue of another kernel. */
#include "cpu/chain.h"
#include "cpu/element.h"
#include "cpu/epilogue.h"
#include "cpu/planners.h"

enum {
    /* Without temporaries nothing has to stay in L1, and a tile is only a unit of work. */
    DIRECT_TILE_ELEMENTS = 4096,
    /* A transposing tile spans whole cache lines both ways. */
    TRANSPOSE_ROWS = 32
};

/* Where a tile lies, and what its cells are found from. */
typedef struct frame {
    const worker *worker;
    char *local;
    int64_t index[RANK_MAX]; /* of its first element */
    int64_t rows, columns;
    tile block;
} frame;

ALWAYS_INLINE tile locate(const chain *c, const cell *each, const frame *f) {
    switch (each->home) {
    case HOME_TEMPORARY: {
        int64_t width = each->by_column ? f->columns : 1;
        return (tile){f->local + each->offset, each->by_row ? width : 0, each->by_column,
                      each->dtype};
    }
    case HOME_BUFFER: {
        int64_t position = 0;
        for (int axis = 0; axis < c->rank; axis++)
            position += f->index[axis] * each->strides[axis];
        char *data =
            (char *)f->worker->buffers[each->buffer] + each->offset + position * each->size;
        return (tile){data, each->strides[c->rank - 2], each->strides[c->rank - 1], each->dtype};
    }
    case HOME_CONSTANT: return (tile){(void *)&each->constant, 0, 0, each->dtype};
    default: return f->block;
    }
}

static bool rows_adjoin(const tile *t, int64_t columns) {
    return t->stride == t->step * columns;
}

static bool run_tile(const chain *c, const frame *f) {
    for (const cell *each = c->cells; each < c->cells + c->cell_count; each++) {
        if (!each->kernel)
            continue;
        tile_job job;
        job.op = each->op;
        job.rows = each->by_row ? f->rows : 1;
        job.columns = each->by_column ? f->columns : 1;
        job.out = locate(c, each, f);
        bool one_row = rows_adjoin(&job.out, job.columns);
        for (int i = 0; i < TILE_INPUTS; i++) {
            job.in[i] = locate(c, &c->cells[each->inputs[i]], f);
            one_row &= rows_adjoin(&job.in[i], job.columns);
        }
        if (one_row) {
            job.columns *= job.rows;
            job.rows = 1;
        }
        if (!each->kernel(&job)) {
            worker_fail(f->worker, RUSH_ARITHMETIC_ERROR, "integer division by zero");
            return false;
        }
    }
    return true;
}

typedef struct tile_shape {
    int64_t rows, columns;
} tile_shape;

/* The tiles for a plane, or a block of one, of this size. */
static tile_shape choose_tile(const chain *c, int64_t rows, int64_t columns) {
    int64_t elements = c->local_bytes > 0 ? TILE_ELEMENTS : DIRECT_TILE_ELEMENTS;
    if (rows * columns <= elements)
        return (tile_shape){rows, columns};
    if (c->transposes && rows >= TRANSPOSE_ROWS && columns * TRANSPOSE_ROWS > elements)
        return (tile_shape){TRANSPOSE_ROWS, elements / TRANSPOSE_ROWS};
    if (c->transposes && rows < TRANSPOSE_ROWS)
        return (tile_shape){rows, elements / rows / 16 * 16};
    if (columns >= elements)
        return (tile_shape){1, elements};
    return (tile_shape){elements / columns, columns};
}

typedef struct chain_params {
    const chain *chain;
    int64_t extents[RANK_MAX]; /* of a tile, along each axis */
    int64_t counts[RANK_MAX];  /* of tiles, likewise */
    sharing tiles;
} chain_params;

static void chain_task(const void *params, int64_t task, const worker *w) {
    const chain_params *job = params;
    const chain *c = job->chain;
    item_range range = share_of(job->tiles, task);
    frame f = {.worker = w, .local = w->local};
    int64_t rest = range.first;
    for (int axis = c->rank - 1; rest > 0; axis--) {
        f.index[axis] = rest % job->counts[axis] * job->extents[axis];
        rest /= job->counts[axis];
    }
    int rows = c->rank - 2;
    int columns = c->rank - 1;
    for (int64_t i = range.first; i < range.end; i++) {
        f.rows = smaller_of(job->extents[rows], c->shape[rows] - f.index[rows]);
        f.columns = smaller_of(job->extents[columns], c->shape[columns] - f.index[columns]);
        if (!run_tile(c, &f))
            return;
        for (int axis = columns; axis >= 0; axis--) {
            f.index[axis] += job->extents[axis];
            if (f.index[axis] < c->shape[axis])
                break;
            f.index[axis] = 0;
        }
    }
}

static void plan_chain(planning *p, const chain *c) {
    if (!c)
        return;
    tile_shape shape = choose_tile(c, c->shape[c->rank - 2], c->shape[c->rank - 1]);
    chain_params job = {.chain = c};
    for (int axis = 0; axis < c->rank - 2; axis++)
        job.extents[axis] = 1;
    job.extents[c->rank - 2] = shape.rows;
    job.extents[c->rank - 1] = shape.columns;
    int64_t tiles = 1;
    for (int axis = 0; axis < c->rank; axis++) {
        job.counts[axis] = piece_count(c->shape[axis], job.extents[axis]);
        tiles *= job.counts[axis];
    }
    job.tiles = plan_sharing(p, tiles, c->cycles * (double)(shape.rows * shape.columns));
    plan_phase(p, chain_task, &job, sizeof job, job.tiles.tasks, c->local_bytes);
}

void plan_elementwise(planning *p) {
    plan_chain(p, chain_of_step(p));
}

void plan_copy(planning *p, const view *to, const view *from) {
    if (layout_count(&to->layout) > 0)
        plan_chain(p, chain_of_copy(p, to, from));
}

void plan_fill(planning *p, const view *to, const void *element) {
    if (layout_count(&to->layout) > 0)
        plan_chain(p, chain_of_fill(p, to, element));
}

struct epilogue {
    chain chain;
};

const epilogue *plan_epilogue(planning *p, const view *result, const uint8_t *order, int skip) {
    return (const epilogue *)chain_of_epilogue(p, result, order, skip);
}

size_t epilogue_local_bytes(const epilogue *e) {
    return e ? e->chain.local_bytes : 0;
}

void epilogue_apply(const epilogue *e, const worker *w, void *local, float *block, int64_t stride,
                    int64_t row, int64_t rows, int64_t column, int64_t columns) {
    const chain *c = &e->chain;
    int row_axis = c->rank - 2;
    tile_shape shape = choose_tile(c, rows, columns);
    frame f;
    f.worker = w;
    f.local = local;
    for (int64_t i = 0; i < rows; i += f.rows) {
        int64_t rest = row + i;
        for (int axis = row_axis; axis > 0; axis--) {
            f.index[axis] = rest % c->shape[axis];
            rest /= c->shape[axis];
        }
        f.index[0] = rest;
        f.rows =
            smaller_of(smaller_of(shape.rows, rows - i), c->shape[row_axis] - f.index[row_axis]);
        for (int64_t j = 0; j < columns; j += shape.columns) {
            f.index[row_axis + 1] = column + j;
            f.columns = smaller_of(shape.columns, columns - j);
            f.block = (tile){block + i * stride + j, stride, 1, RUSH_F32};
            if (!run_tile(c, &f))
                return;
        }
    }
}
