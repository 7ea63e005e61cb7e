/* Ragged sizes as tensors, and the guard nodes that hold every example to what was required. */
#include "passes/batch/private.h"

#include <inttypes.h>

bool batch_reads_ragged(const batcher *b, dim size) {
    return size_find_symbol_outside(b->to->sizes, size, b->pass->shared) >= 0;
}

bool batch_is_ragged(const batcher *b, dim size) {
    return !dim_is_number(size) && batch_reads_ragged(b, size_simplify(b->to->sizes, size));
}

uint32_t batch_ragged_axes(const batcher *b, type t) {
    uint32_t axes = 0;
    for (int axis = 0; axis < t.rank; axis++)
        axes |= (uint32_t)batch_is_ragged(b, t.shape[axis]) << axis;
    return axes;
}

static value evaluate_symbol(batcher *b, int index) {
    value each = batch_symbol(b, index);
    if (each)
        return each;
    return graph_fail(b->to, RUSH_INVALID, "batch: the ragged symbol %s has no value here",
                      sizes_symbol_label(b->to->sizes, index));
}

static bool is_connective(size_op op) {
    return op == SIZE_AND || op == SIZE_OR;
}

/* As batch_evaluate, except that a condition may come as bool. A division by zero fails the run,
 * unless there is a `defined`, which is then false for that example. It starts as NULL, for true.
 */
static value evaluate(batcher *b, dim size, value *defined) {
    static const opcode operators[SIZE_OP_COUNT] = {
        [SIZE_ADD] = OP_ADD,       [SIZE_SUB] = OP_SUB,    [SIZE_MUL] = OP_MUL, [SIZE_MOD] = OP_MOD,
        [SIZE_DIV] = OP_FLOOR_DIV, [SIZE_LARGER] = OP_MAX, [SIZE_MIN] = OP_MIN, [SIZE_EQ] = OP_EQ,
        [SIZE_LT] = OP_LT,         [SIZE_LE] = OP_LE,      [SIZE_AND] = OP_AND, [SIZE_OR] = OP_OR};
    graph *g = b->to;
    size_parts parts;
    bool has_parts = size_split(g->sizes, size, &parts);
    if (!batch_reads_ragged(b, size) && !(has_parts && defined))
        return emit_size(g, RUSH_I64, size);
    if (!has_parts)
        return evaluate_symbol(b, size_symbol_index(g->sizes, size));
    dtype t = is_connective(parts.op) || parts.op == SIZE_NOT ? RUSH_BOOL : RUSH_I64;
    value first = emit_cast(g, evaluate(b, parts.a, defined), t);
    if (parts.op == SIZE_NOT)
        return emit_unary(g, OP_NOT, first);
    value second = emit_cast(g, evaluate(b, parts.b, defined), t);
    if (defined && (parts.op == SIZE_DIV || parts.op == SIZE_MOD) && !dim_is_number(parts.b)) {
        value divides = emit_cast(g, second, RUSH_BOOL);
        *defined = *defined ? emit_binary(g, OP_AND, *defined, divides) : divides;
        second = emit_where(g, divides, second, graph_integer(g, RUSH_I64, 1));
    }
    return emit_binary(g, operators[parts.op], first, second);
}

/* As a run tests a requirement: a comparison that divides by zero does not hold, and the other side
 * of an `or` still may. */
static value test_condition(batcher *b, dim condition) {
    graph *g = b->to;
    size_parts parts;
    if (size_split(g->sizes, condition, &parts) && is_connective(parts.op)) {
        value first = test_condition(b, parts.a);
        return emit_binary(g, parts.op == SIZE_AND ? OP_AND : OP_OR, first,
                           test_condition(b, parts.b));
    }
    value defined = NULL;
    value holds = emit_cast(g, evaluate(b, condition, &defined), RUSH_BOOL);
    return defined ? emit_binary(g, OP_AND, holds, defined) : holds;
}

value batch_evaluate(batcher *b, dim size) {
    return emit_cast(b->to, evaluate(b, size, NULL), RUSH_I64);
}

value batch_sizes(batcher *b, dim size) {
    row_space *space = batch_space(b, size);
    if (!space->sizes)
        space->sizes = emit_expand(b->to, batch_evaluate(b, space->size), 1, &b->count);
    return space->sizes;
}

dim batch_bind_count(batcher *b, value count) {
    const symbol description = {.max = INT64_MAX, .hint = NO_HINT, .at_run_time = true};
    const dim size = size_symbol(b->to->sizes, description);
    value scalar = emit_reshape(b->to, count, 0, NULL);
    emit_node(b->to, OP_BIND, &scalar, 1, &size, 1);
    return size;
}

static void add_condition(batcher *b, value holds, text *what) {
    text_append(what, " in every example");
    if (text_status(what) != RUSH_OK)
        graph_fail(b->to, RUSH_NO_MEMORY, "%s", status_message());
    batch_add_check(b, holds, BATCH_CHECK_CONDITION, text_chars(what));
    text_free(what);
}

static void check_bound(batcher *b, int index, bool is_least, int64_t bound) {
    graph *g = b->to;
    value sides[] = {evaluate_symbol(b, index), graph_integer(g, RUSH_I64, bound)};
    text what = {0};
    text_append(&what, "%s %s %" PRId64, sizes_symbol_label(g->sizes, index),
                is_least ? ">=" : "<=", bound);
    add_condition(b, emit_binary(g, OP_LE, sides[is_least], sides[!is_least]), &what);
}

static void check_range(batcher *b, int index) {
    const symbol range = *sizes_symbol(b->to->sizes, index);
    check_bound(b, index, true, range.min);
    if (range.max < INT64_MAX)
        check_bound(b, index, false, range.max);
}

/* Checks the requirements that read a ragged symbol and can be evaluated: all of them if `bound` is
 * negative, and otherwise those that waited for that symbol. */
static void check_requirements(batcher *b, int bound) {
    graph *g = b->to;
    const char *origin = graph_origin(g);
    for (int i = 0; i < b->pass->guard_count; i++) {
        dim condition = sizes_guard(g->sizes, i);
        if ((bound >= 0 && !size_reads_symbol(g->sizes, condition, bound)) ||
            !batch_reads_ragged(b, condition) ||
            size_find_symbol_outside(g->sizes, condition, b->scope->known) >= 0)
            continue;
        graph_set_origin(g, sizes_guard_origin(g->sizes, i));
        text what = {0};
        size_print(g->sizes, condition, &what);
        add_condition(b, test_condition(b, condition), &what);
    }
    graph_set_origin(g, origin);
}

void batch_check_symbol(batcher *b, int index) {
    b->scope->known[index] = true;
    if (b->pass->shared[index])
        b->pass->bound_once[index] = true;
    else
        check_range(b, index);
    check_requirements(b, index);
}

void batch_check_given_symbols(batcher *b) {
    for (int i = 0; i < b->pass->symbol_count; i++) {
        b->scope->known[i] = !sizes_symbol(b->to->sizes, i)->at_run_time;
        if (!b->pass->shared[i])
            check_range(b, i);
    }
    check_requirements(b, -1);
}

bool batch_symbol_meets_ragged(const batcher *b, int index) {
    for (int i = 0; i < b->pass->guard_count; i++) {
        dim condition = sizes_guard(b->to->sizes, i);
        if (size_reads_symbol(b->to->sizes, condition, index) && batch_reads_ragged(b, condition))
            return true;
    }
    return false;
}
