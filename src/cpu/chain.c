/* Translates elementwise nodes into a chain: picks its axes, its kernels and its temporaries. */
#include "cpu/chain.h"

#include "cpu/element.h"
#include "cpu/planners.h"
#include "cpu/scalar_kernels.h"

#include <stdlib.h>

/* A plane with fewer elements than this does not repay the cost of starting a tile. */
enum { PLANE_ELEMENTS_MIN = 256 };

enum { NO_CELL = -1 };

/* A value's cells: in its own dtype, and in its compute dtype. Each is made when first needed. */
typedef struct term {
    dtype dtype;
    int stored, wide;
} term;

/* After an error, every function here adds nothing and gives cell 0, which is the output. */
typedef struct translation {
    planning *planning;
    const layout *space;
    chain chain;
    size_t capacity;
    int first_byproduct; /* the cell of its buffer, which those of the others follow */
} translation;

static bool failed(const translation *t) {
    return t->planning->error != RUSH_OK;
}

static int add_cell(translation *t, cell c) {
    if (failed(t))
        return 0;
    size_t needed = (size_t)t->chain.cell_count + 1;
    if (!memory_reserve(&t->chain.cells, &t->capacity, needed, sizeof c)) {
        t->planning->error = RUSH_NO_MEMORY;
        return 0;
    }
    c.size = (int)dtype_size(c.dtype);
    t->chain.cells[t->chain.cell_count] = c;
    return t->chain.cell_count++;
}

static term stored_term(dtype type_of, int stored) {
    return (term){type_of, stored, NO_CELL};
}

/* Until choose_axes, the strides are those of the space's own axes. */
static term add_buffer(translation *t, const view *v) {
    int rank = t->space->rank;
    int64_t *strides = plan_table(t->planning, (size_t)larger_of(rank, 2), sizeof *strides);
    if (strides) {
        layout spread = layout_broadcast(&v->layout, rank, t->space->shape);
        memcpy(strides, spread.strides, (size_t)rank * sizeof *strides);
    }
    cell c = {.home = HOME_BUFFER,
              .dtype = v->layout.dtype,
              .buffer = v->buffer,
              .offset = v->offset,
              .strides = strides};
    return stored_term(c.dtype, add_cell(t, c));
}

static term add_element(translation *t, dtype type_of, const void *element) {
    cell c = {.home = HOME_CONSTANT, .dtype = type_of};
    memcpy(&c.constant, element, dtype_size(type_of));
    return stored_term(type_of, add_cell(t, c));
}

static term add_constant(translation *t, const constant *k) {
    if (!failed(t))
        t->planning->error = blob_pin(k->blob);
    if (failed(t))
        return stored_term(k->layout.dtype, 0);
    term x = add_element(t, k->layout.dtype, (const char *)blob_data(k->blob) + k->offset);
    blob_unpin(k->blob);
    return x;
}

/* ---- Axes. Every buffer is added before they are chosen, and every kernel after. */

/* Makes the space's axes those in `axes`, of the given sizes. Axis -1 is a new one of size 1. */
static void take_axes(chain *c, int rank, const int *axes, const int64_t *shape) {
    for (cell *each = c->cells; each < c->cells + c->cell_count; each++) {
        if (each->home != HOME_BUFFER)
            continue;
        int64_t strides[RANK_MAX];
        for (int i = 0; i < rank; i++)
            strides[i] = shape[i] == 1 ? 0 : each->strides[axes[i]];
        memcpy(each->strides, strides, (size_t)rank * sizeof *strides);
        each->by_row = each->strides[rank - 2] != 0;
        each->by_column = each->strides[rank - 1] != 0;
    }
    c->rank = rank;
    memcpy(c->shape, shape, (size_t)rank * sizeof *shape);
}

static bool axes_merge(const chain *c, int outer, int inner, int64_t inner_size) {
    for (const cell *each = c->cells; each < c->cells + c->cell_count; each++)
        if (each->home == HOME_BUFFER && each->strides[outer] != each->strides[inner] * inner_size)
            return false;
    return true;
}

/* Puts the axes in `order`, dropping those of size 1 and merging neighbours that every buffer walks
 * as one. With `keep_columns`, the innermost stays as it is. */
static void choose_axes(translation *t, const uint8_t *order, bool keep_columns) {
    if (failed(t))
        return;
    int axes[RANK_MAX + 2] = {-1, -1};
    int64_t shape[RANK_MAX + 2] = {1, 1};
    int end = 2;
    for (int place = 0; place < t->space->rank; place++) {
        int axis = order ? order[place] : place;
        int64_t size = t->space->shape[axis];
        bool kept = keep_columns && place == t->space->rank - 1;
        if (size == 1 && !kept)
            continue;
        if (!kept && end > 2 && axes_merge(&t->chain, axes[end - 1], axis, size))
            shape[end - 1] *= size;
        else
            shape[end++] = size;
        axes[end - 1] = axis;
    }
    int rank = (int)larger_of(end - 2, 2);
    take_axes(&t->chain, rank, axes + end - rank, shape + end - rank);
}

/* An axis along which some buffer is contiguous though it is not along the columns, or -1. */
static int transposed_axis(const chain *c) {
    for (const cell *each = c->cells; each < c->cells + c->cell_count; each++)
        if (each->home == HOME_BUFFER && llabs(each->strides[c->rank - 1]) > 1)
            for (int axis = 0; axis < c->rank - 1; axis++)
                if (each->strides[axis] == 1)
                    return axis;
    return -1;
}

/* Any outer axis may serve as the rows, where the order of the tiles is free. */
static void choose_rows(chain *c) {
    int rows = c->rank - 2;
    int best = transposed_axis(c);
    c->transposes = best >= 0;
    if (best < 0)
        best = rows;
    if (c->shape[best] * c->shape[c->rank - 1] < PLANE_ELEMENTS_MIN / (c->transposes ? 8 : 1))
        for (int axis = 0; axis <= rows; axis++)
            if (c->shape[axis] > c->shape[best])
                best = axis;

    int axes[RANK_MAX];
    int64_t shape[RANK_MAX];
    for (int i = 0; i < c->rank; i++) {
        axes[i] = i == rows ? best : i + (i >= best && i < rows);
        shape[i] = c->shape[axes[i]];
    }
    take_axes(c, c->rank, axes, shape);
}

/* For a chain that covers its whole output, in the order in which that lies. */
static void choose_free_axes(translation *t) {
    uint8_t order[RANK_MAX];
    layout_order(t->space, order);
    choose_axes(t, order, false);
    if (!failed(t))
        choose_rows(&t->chain);
}

/* ---- Kernels. */

static int add_kernel(translation *t, tile_fn *kernel, opcode op, dtype result, const int *inputs,
                      int count) {
    if (failed(t))
        return 0;
    cell c = {.kernel = kernel, .op = op, .home = HOME_TEMPORARY, .dtype = result};
    for (int i = 0; i < TILE_INPUTS; i++) {
        c.inputs[i] = inputs[i < count ? i : 0];
        c.by_row |= t->chain.cells[c.inputs[i]].by_row;
        c.by_column |= t->chain.cells[c.inputs[i]].by_column;
    }
    return add_cell(t, c);
}

/* Whether kernels other than `move` can read and write it. */
static bool has_plain_step(const chain *c, const cell *each) {
    return each->home != HOME_BUFFER || !each->by_column || each->strides[c->rank - 1] == 1;
}

static int add_move(translation *t, int from, dtype type_of) {
    return add_kernel(t, t->planning->kernels->move, OP_COPY, type_of, &from, 1);
}

static int add_convert(translation *t, int from, dtype to) {
    if (failed(t) || t->chain.cells[from].dtype == to)
        return from;
    return add_kernel(t, t->planning->kernels->convert, OP_CAST, to, &from, 1);
}

static int readable_cell(translation *t, const term *x) {
    bool plain = failed(t) || has_plain_step(&t->chain, &t->chain.cells[x->stored]);
    return plain ? x->stored : add_move(t, x->stored, x->dtype);
}

static int wide_cell(translation *t, term *x) {
    if (x->wide == NO_CELL)
        x->wide = add_convert(t, readable_cell(t, x), compute_dtype(x->dtype));
    return x->wide;
}

static int stored_cell(translation *t, term *x) {
    if (x->stored == NO_CELL)
        x->stored = add_convert(t, x->wide, x->dtype);
    return x->stored;
}

/* A result just computed. Passing through a narrower dtype is what rounds or wraps it. */
static term computed_term(translation *t, dtype type_of, int wide) {
    if (type_of == RUSH_BOOL)
        return (term){type_of, NO_CELL, wide};
    return stored_term(type_of, add_convert(t, wide, type_of));
}

/* `in` is the operands' compute dtype. */
static int add_operator(translation *t, opcode op, dtype in, int *inputs, int count) {
    dtype result = op_has(op, OP_COMPARES) ? RUSH_F32 : in;
    if (in != RUSH_F32)
        return add_kernel(t, scalar_map, op, result, inputs, count);
    if (op != OP_FLOOR_DIV && op != OP_REM && op != OP_MOD && op != OP_ATAN2 && op != OP_LOG_GAMMA)
        return add_kernel(t, t->planning->kernels->map, op, result, inputs, count);
    for (int i = 0; i < count; i++)
        inputs[i] = add_convert(t, inputs[i], RUSH_F64);
    return add_convert(t, add_kernel(t, scalar_map, op, RUSH_F64, inputs, count), RUSH_F32);
}

/* x op 0 */
static term add_against_zero(translation *t, opcode op, term *x) {
    dtype in = compute_dtype(x->dtype);
    int inputs[2];
    inputs[0] = wide_cell(t, x);
    inputs[1] = add_element(t, in, &(int64_t){0}).stored;
    dtype result = op_has(op, OP_COMPARES) ? RUSH_BOOL : x->dtype;
    return computed_term(t, result, add_operator(t, op, in, inputs, 2));
}

static term add_cast(translation *t, term *x, dtype to) {
    if (x->dtype == to)
        return *x;
    if (to == RUSH_BOOL)
        return add_against_zero(t, OP_NE, x);
    if (x->dtype == RUSH_I8 && compute_dtype(to) == RUSH_F32) /* as quantised weights are */
        return computed_term(t, to, add_convert(t, readable_cell(t, x), RUSH_F32));
    return computed_term(t, to, add_convert(t, wide_cell(t, x), compute_dtype(to)));
}

/* What does an operator's work on the floats 0 and 1. */
static opcode on_truth_values(opcode op) {
    switch (op) {
    case OP_AND: return OP_MUL;
    case OP_OR: return OP_MAX;
    case OP_XOR: return OP_NE;
    default: return op;
    }
}

/* Squares and cubes are products, as in PyTorch. */
static int add_power(translation *t, dtype in, int base, int exponent) {
    int power = base;
    for (int i = 1; i < exponent; i++)
        power = add_operator(t, OP_MUL, in, (int[]){power, base}, 2);
    return power;
}

static term add_node(translation *t, value n, term *const *operands) {
    opcode op = n->is.op;
    int count = n->is.operand_count;
    dtype in = operands[op == OP_WHERE]->dtype;
    if (op == OP_CAST || op == OP_COPY || op == OP_DETACH)
        return add_cast(t, operands[0], n->type.dtype);
    if (op == OP_RELU)
        return add_against_zero(t, OP_MAX, operands[0]);
    if (op == OP_NOT && in == RUSH_BOOL)
        return add_against_zero(t, OP_EQ, operands[0]);

    int inputs[TILE_INPUTS] = {0};
    for (int i = 0; i < count && i < TILE_INPUTS; i++)
        inputs[i] = wide_cell(t, operands[i]);
    double exponent = 0;
    if (op == OP_POW && value_as_real(n->is.operands[1], &exponent) &&
        (exponent == 2 || exponent == 3))
        return computed_term(t, in, add_power(t, compute_dtype(in), inputs[0], (int)exponent));
    if (in == RUSH_BOOL)
        op = on_truth_values(op);
    return computed_term(t, n->type.dtype, add_operator(t, op, compute_dtype(in), inputs, count));
}

/* ---- Finishing. */

/* An output may be an operand too, or an epilogue's block, which its kernels read. */
static bool coincide(const chain *c, int first, int second) {
    const cell *a = &c->cells[first];
    const cell *b = &c->cells[second];
    return a == b || (a->home == HOME_BUFFER && b->home == HOME_BUFFER && a->buffer == b->buffer &&
                      a->offset == b->offset);
}

static bool is_read_after(const chain *c, int read, int place) {
    for (const cell *each = c->cells + place + 1; each < c->cells + c->cell_count; each++)
        for (int i = 0; each->kernel && i < TILE_INPUTS; i++)
            if (coincide(c, each->inputs[i], read))
                return true;
    return false;
}

/* Lets the value's own kernel write to cell `to` if it can, and otherwise moves the value there. */
static void write_output(translation *t, term *x, int to) {
    int last = stored_cell(t, x);
    if (failed(t) || coincide(&t->chain, last, to))
        return;
    chain *c = &t->chain;
    cell output = c->cells[to];
    const cell *source = &c->cells[last];
    bool covers = source->by_row == output.by_row && source->by_column == output.by_column;
    if (source->home != HOME_TEMPORARY || !covers || !has_plain_step(c, &output) ||
        is_read_after(c, to, last))
        last = add_move(t, last, x->dtype);
    if (failed(t))
        return;
    output.kernel = c->cells[last].kernel;
    output.op = c->cells[last].op;
    memcpy(output.inputs, c->cells[last].inputs, sizeof output.inputs);
    c->cells[last] = output;
}

/* Gives each temporary the first place in local memory that no live one holds. */
static void place_temporaries(translation *t) {
    chain *c = &t->chain;
    int *last_use = memory_new(2 * (size_t)c->cell_count, sizeof *last_use);
    if (!last_use) {
        t->planning->error = RUSH_NO_MEMORY;
        return;
    }
    int *held_until = last_use + c->cell_count;
    int64_t place_bytes = 0;
    for (int i = 0; i < c->cell_count; i++) {
        last_use[i] = i;
        for (int k = 0; c->cells[i].kernel && k < TILE_INPUTS; k++)
            last_use[c->cells[i].inputs[k]] = i;
        if (c->cells[i].home == HOME_TEMPORARY)
            place_bytes = larger_of(place_bytes, (int64_t)c->cells[i].size * TILE_ELEMENTS);
    }
    for (int i = 0; i < c->cell_count; i++) {
        if (c->cells[i].home != HOME_TEMPORARY)
            continue;
        int place = 0;
        while (held_until[place] >= i)
            place++;
        held_until[place] = last_use[i];
        c->cells[i].offset = place * place_bytes;
        c->local_bytes = (size_t)larger_of((int64_t)c->local_bytes, (place + 1) * place_bytes);
    }
    memory_free(last_use);
}

static double estimate_cycles(const chain *c, int lanes) {
    double cycles = 0;
    for (const cell *each = c->cells; each < c->cells + c->cell_count; each++) {
        if (each->home == HOME_BUFFER && each->by_column && !each->kernel)
            cycles += each->size / 32.0;
        if (each->kernel) {
            double cost = op_has(each->op, OP_COSTLY) ? 12 : 1.5;
            cycles += each->kernel == scalar_map ? 2 * cost : cost / lanes;
        }
    }
    return cycles;
}

/* Ends the translation, with `x` as its output. */
static const chain *finish(translation *t, term x) {
    write_output(t, &x, 0);
    if (!failed(t)) {
        chain_fold_products(&t->chain, t->planning->kernels);
        place_temporaries(t);
    }
    chain *kept = plan_table(t->planning, 1, sizeof *kept);
    cell *cells = plan_table(t->planning, (size_t)t->chain.cell_count, sizeof *cells);
    if (kept && cells && t->chain.cells) {
        *kept = t->chain;
        kept->cells = memcpy(cells, t->chain.cells, (size_t)kept->cell_count * sizeof *cells);
        kept->cycles = estimate_cycles(kept, t->planning->kernels->lanes);
    }
    memory_free(t->chain.cells);
    return failed(t) ? NULL : kept;
}

static translation begin(planning *p, const view *output) {
    translation t = {.planning = p, .space = &output->layout};
    add_buffer(&t, output);
    return t;
}

/* ---- Regions. `terms` has an entry for each node, by id. */

static term *new_terms(translation *t, const graph *region) {
    term *terms = failed(t) ? NULL : memory_new((size_t)region->node_count, sizeof *terms);
    if (!terms && !failed(t))
        t->planning->error = RUSH_NO_MEMORY;
    return terms;
}

/* Adds the inputs and constants that the elementwise nodes from `first` on read. An anchor's own
 * operands need not broadcast to the space, so they must stay out. */
static void add_leaves(translation *t, const graph *region, int first, term *terms) {
    for (int id = 0; id < region->node_count; id++)
        terms[id].stored = NO_CELL;
    for (int id = first; id < region->node_count; id++) {
        value n = region->nodes[id];
        for (int i = 0; node_is_elementwise(n) && i < n->is.operand_count; i++)
            terms[n->is.operands[i]->id].stored = 0;
    }
    t->first_byproduct = t->chain.cell_count;
    for (int i = 0; i < t->planning->step->byproduct_count; i++)
        add_buffer(t, &t->planning->step->byproducts[i]);
    for (int i = 0; i < region->input_count; i++)
        if (terms[region->inputs[i]->id].stored != NO_CELL)
            terms[region->inputs[i]->id] = add_buffer(t, &t->planning->step->operands[i]);
    for (int id = 0; id < region->node_count; id++) {
        value n = region->nodes[id];
        if (n->is.op == OP_CONSTANT && terms[id].stored != NO_CELL)
            terms[id] = add_constant(t, n->constant);
        else if (n->is.op != OP_INPUT)
            terms[id] = stored_term(RUSH_F32, 0); /* the block, if it is not computed here */
    }
}

/* Frees `terms`, which may be NULL after an error. */
static const chain *finish_region(translation *t, const graph *region, int first, term *terms) {
    for (int id = first; terms && id < region->node_count; id++) {
        value n = region->nodes[id];
        if (!node_is_elementwise(n))
            continue;
        term *operands[TILE_INPUTS];
        for (int i = 0; i < TILE_INPUTS; i++)
            operands[i] = &terms[n->is.operands[i < n->is.operand_count ? i : 0]->id];
        terms[id] = add_node(t, n, operands);
    }
    const step *s = t->planning->step;
    for (int i = 0; terms && i < s->byproduct_count; i++) {
        dim index = s->graph->nodes[s->node->id + 1 + i]->is.attrs[0];
        write_output(t, &terms[region->outputs[index]->id], t->first_byproduct + i);
    }
    term output = terms ? terms[region->outputs[0]->id] : stored_term(RUSH_F32, 0);
    memory_free(terms);
    return finish(t, output);
}

const chain *chain_of_step(planning *p) {
    value n = p->step->node;
    translation t = begin(p, &p->step->result);
    if (n->is.op == OP_FUSED) {
        term *terms = new_terms(&t, n->is.regions[0]);
        if (terms)
            add_leaves(&t, n->is.regions[0], 0, terms);
        choose_free_axes(&t);
        return finish_region(&t, n->is.regions[0], 0, terms);
    }
    term terms[TILE_INPUTS] = {0};
    term *const operands[TILE_INPUTS] = {&terms[0], &terms[1], &terms[2]};
    for (int i = 0; i < n->is.operand_count; i++)
        terms[i] = add_buffer(&t, &p->step->operands[i]);
    choose_free_axes(&t);
    return finish(&t, add_node(&t, n, operands));
}

const chain *chain_of_epilogue(planning *p, const view *result, const uint8_t *order, int skip) {
    if (p->step->node->is.op != OP_FUSED)
        return NULL;
    const graph *region = p->step->node->is.regions[0];
    int first = 0;
    for (; first < region->node_count; first++)
        if (node_is_elementwise(region->nodes[first]) && skip-- == 0)
            break;
    if (first == region->node_count)
        return NULL;

    translation t = {.planning = p, .space = &result->layout};
    add_cell(&t, (cell){.home = HOME_BLOCK, .dtype = RUSH_F32, .by_row = true, .by_column = true});
    term *terms = new_terms(&t, region);
    if (terms)
        add_leaves(&t, region, first, terms);
    choose_axes(&t, order, true);
    if (!failed(&t))
        t.chain.transposes = transposed_axis(&t.chain) == t.chain.rank - 2;
    return finish_region(&t, region, first, terms);
}

const chain *chain_of_copy(planning *p, const view *to, const view *from) {
    translation t = begin(p, to);
    term x = add_buffer(&t, from);
    choose_free_axes(&t);
    return finish(&t, add_cast(&t, &x, to->layout.dtype));
}

const chain *chain_of_fill(planning *p, const view *to, const void *element) {
    translation t = begin(p, to);
    choose_free_axes(&t);
    return finish(&t, add_element(&t, to->layout.dtype, element));
}
