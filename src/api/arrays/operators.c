/* The public operators on arrays: any row of the table, and a few with NumPy's conventions. */
#include "api/arrays/recording.h"
#include "ir/shape/rule.h"
#include "passes/grad/emit.h"

#include <string.h>

/* Any row. */

static status import_operation(const rush_array_operation *given, operation *what) {
    if (!given || !given->name)
        return fail(RUSH_INVALID, "the operation or its name is NULL");
    what->op = op_find(given->name, strlen(given->name));
    if (what->op == OP_COUNT)
        return fail(RUSH_INVALID, "no operator is named '%s'", given->name);
    if (op_table[what->op].family == FAMILY_CONTROL)
        return fail(RUSH_UNSUPPORTED, "%s: it is an operator of graphs, and not of arrays",
                    given->name);
    TRY(check_list(given->attributes, given->attribute_count, "attributes"));
    TRY(check_list(given->reals, given->real_count, "reals"));
    int real_count = shape_rule_for(what->op).real_count;
    if ((int)given->real_count != real_count)
        return fail(RUSH_INVALID, "%s: it takes %d real%s, not %zu", given->name, real_count,
                    real_count == 1 ? "" : "s", given->real_count);
    what->attrs = given->attributes;
    what->attr_count = (int)given->attribute_count;
    what->operand_count = (int)given->operand_count;
    for (int i = 0; i < real_count; i++)
        what->reals[i] = given->reals[i];
    return RUSH_OK;
}

rush_array rush_apply(rush_context *c, const rush_array_operation *what) {
    operation imported = {0};
    status code = import_operation(what, &imported);
    if (code != RUSH_OK || !what)
        return context_fail(c, code);
    recording r;
    if (!recording_begin(&r, what->name, c, what->operands, what->operand_count))
        return recording_failure(&r);
    imported.operands = r.operands;
    return recording_end(&r, trace_emit(r.trace, &imported));
}

static rush_array apply_plain(const char *name, const rush_array *operands, size_t count) {
    rush_context *c = NULL;
    for (size_t i = 0; !c && i < count; i++)
        c = operands[i].context;
    return rush_apply(c, &(rush_array_operation){name, operands, count, NULL, 0, NULL, 0});
}

rush_array rush_unary(const char *name, rush_array x) {
    return apply_plain(name, &x, 1);
}

rush_array rush_binary(const char *name, rush_array a, rush_array b) {
    return apply_plain(name, (rush_array[]){a, b}, 2);
}

rush_array rush_add(rush_array a, rush_array b) {
    return rush_binary("add", a, b);
}

rush_array rush_sub(rush_array a, rush_array b) {
    return rush_binary("sub", a, b);
}

rush_array rush_mul(rush_array a, rush_array b) {
    return rush_binary("mul", a, b);
}

rush_array rush_div(rush_array a, rush_array b) {
    return rush_binary("div", a, b);
}

rush_array rush_where(rush_array condition, rush_array a, rush_array b) {
    return apply_plain("where", (rush_array[]){condition, a, b}, 3);
}

rush_array rush_cast(rush_array x, rush_dtype t) {
    const rush_size to = t;
    return rush_apply(x.context, &(rush_array_operation){"cast", &x, 1, &to, 1, NULL, 0});
}

/* Checks, which leave their errors in the builder. */

/* Counted from the start; 0 after an error. */
static int find_axis(const recording *r, int32_t axis) {
    int rank = r->operands[0]->type.rank;
    if (axis >= -rank && axis < rank)
        return axis < 0 ? axis + rank : axis;
    text given = {0};
    type_describe(r->graph->sizes, r->operands[0]->type, &given);
    graph_fail(r->graph, RUSH_INVALID, "%s: %s has no axis %d", r->name, text_chars(&given),
               (int)axis);
    text_free(&given);
    return 0;
}

/* Copies the shape, and gives its rank; 0 after an error. */
static int import_shape(const recording *r, int32_t rank, const rush_size *shape, dim *result) {
    if (rank < 0 || rank > RANK_MAX)
        graph_fail(r->graph, RUSH_INVALID, "%s: the rank is %d, and must be from 0 to %d", r->name,
                   (int)rank, RANK_MAX);
    else if (rank > 0 && !shape)
        graph_fail(r->graph, RUSH_INVALID, "%s: the shape is NULL", r->name);
    else if (rank > 0)
        memcpy(result, shape, (size_t)rank * sizeof *shape);
    return graph_failed(r->graph) ? 0 : rank;
}

/* Making. */

rush_array rush_full(rush_context *c, rush_dtype t, int32_t rank, const rush_size *shape,
                     double number) {
    rush_array filling = rush_scalar(c, t, number);
    recording r;
    if (!recording_begin(&r, "full", c, &filling, 1))
        return recording_failure(&r);
    dim wanted[RANK_MAX] = {0};
    rank = import_shape(&r, rank, shape, wanted);
    return recording_end(&r, emit_expand(r.graph, r.operands[0], rank, wanted));
}

rush_array rush_iota(rush_context *c, rush_size length) {
    const rush_size attributes[] = {length, 0, 1};
    return rush_apply(c, &(rush_array_operation){"iota", NULL, 0, attributes, 3, NULL, 0});
}

static rush_array draw(opcode op, rush_array seed, dtype t, int32_t rank, const rush_size *shape) {
    recording r;
    if (!recording_begin(&r, op_table[op].name, NULL, &seed, 1))
        return recording_failure(&r);
    dim attrs[2 + RANK_MAX] = {0, t};
    rank = import_shape(&r, rank, shape, attrs + 2);
    return recording_end(&r, emit_node(r.graph, op, r.operands, 1, attrs, 2 + rank));
}

rush_array rush_uniform(rush_array seed, rush_dtype t, int32_t rank, const rush_size *shape) {
    return draw(OP_UNIFORM, seed, t, rank, shape);
}

rush_array rush_normal(rush_array seed, rush_dtype t, int32_t rank, const rush_size *shape) {
    return draw(OP_NORMAL, seed, t, rank, shape);
}

/* Products and reductions. */

/* `dropped` has a bit for each axis to leave out, whose size is 1. */
static value drop_axes(graph *g, value x, uint32_t dropped) {
    dim shape[RANK_MAX];
    int rank = 0;
    for (int axis = 0; axis < x->type.rank; axis++)
        if (!(dropped >> axis & 1))
            shape[rank++] = x->type.shape[axis];
    return emit_reshape(g, x, rank, shape);
}

rush_array rush_matmul(rush_array a, rush_array b) {
    recording r;
    if (!recording_begin(&r, "matmul", NULL, (rush_array[]){a, b}, 2))
        return recording_failure(&r);
    graph *g = r.graph;
    bool is_row = r.operands[0]->type.rank == 1;
    bool is_column = r.operands[1]->type.rank == 1;
    value y = emit_matmul(g, is_row ? emit_unsqueeze(g, r.operands[0], 0) : r.operands[0],
                          is_column ? emit_unsqueeze(g, r.operands[1], 1) : r.operands[1]);
    if (!graph_failed(g))
        y = drop_axes(g, y, (is_row + 2U * is_column) << (y->type.rank - 2));
    return recording_end(&r, y);
}

static value emit_mean(graph *g, value x, const dim *axes, int axis_count) {
    if (!dtype_is_float(x->type.dtype))
        return graph_fail(g, RUSH_INVALID, "mean: it is not defined for %s",
                          dtype_name(x->type.dtype));
    dim count = 1;
    for (int i = 0; i < axis_count; i++)
        count = size_mul(g, count, x->type.shape[axes[i]]);
    value sum = emit_reduce(g, OP_SUM, emit_widen(g, x), axes, axis_count);
    return emit_cast(g, emit_div(g, sum, emit_size(g, sum->type.dtype, count)), x->type.dtype);
}

/* The place of the extreme among all the elements, in row-major order. */
static value emit_flat_position(graph *g, opcode op, value x) {
    static const dim ones[RANK_MAX] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const dim count = size_product(g, x->type.shape, x->type.rank);
    return emit_reshape(g, emit_along(g, op, emit_reshape(g, x, 1, &count), 0), x->type.rank, ones);
}

/* The reduced axes stay, and get a bit each in `reduced`. */
static value emit_reduction(const recording *r, int32_t axis, uint32_t *reduced) {
    graph *g = r->graph;
    value x = r->operands[0];
    dim axes[RANK_MAX];
    int count = axis == RUSH_ALL_AXES ? x->type.rank : 1;
    for (int i = 0; i < count; i++) {
        axes[i] = axis == RUSH_ALL_AXES ? i : find_axis(r, axis);
        *reduced |= 1U << axes[i];
    }
    if (graph_failed(g))
        return x;
    if (strcmp(r->name, "mean") == 0)
        return emit_mean(g, x, axes, count);
    opcode op = op_find(r->name, strlen(r->name));
    if (op == OP_COUNT || op_table[op].family != FAMILY_REDUCE)
        return graph_fail(g, RUSH_INVALID, "no reduction is named '%s'", r->name);
    if ((op == OP_ARGMAX || op == OP_ARGMIN) && count != 1)
        return emit_flat_position(g, op, x);
    return emit_reduce(g, op, x, axes, count);
}

rush_array rush_reduce(const char *name, rush_array x, int32_t axis, uint32_t flags) {
    status code = name ? check_flags(flags, RUSH_REDUCE_KEEP)
                       : fail(RUSH_INVALID, "the name of the reduction is NULL");
    if (code != RUSH_OK || !name)
        return context_fail(x.context, code);
    recording r;
    if (!recording_begin(&r, name, NULL, &x, 1))
        return recording_failure(&r);
    uint32_t reduced = 0;
    value y = emit_reduction(&r, axis, &reduced);
    return recording_end(&r, flags & RUSH_REDUCE_KEEP ? y : drop_axes(r.graph, y, reduced));
}

rush_array rush_sum(rush_array x, int32_t axis) {
    return rush_reduce("sum", x, axis, 0);
}

rush_array rush_mean(rush_array x, int32_t axis) {
    return rush_reduce("mean", x, axis, 0);
}

/* Moving elements. */

/* Puts what is left of the elements of `x` in place of the first -1. Any other is then an error. */
static void infer_size(graph *g, value x, int rank, dim *shape) {
    int free_axis = 0;
    while (free_axis < rank && shape[free_axis] != -1)
        free_axis++;
    if (free_axis == rank)
        return;
    shape[free_axis] = 1;
    dim others = size_product(g, shape, rank);
    if (dim_is_number(others) && others <= 0)
        graph_fail(g, RUSH_INVALID, "reshape: beside a size of -1, all must be above 0");
    else
        shape[free_axis] =
            size_apply(g->sizes, SIZE_DIV, size_product(g, x->type.shape, x->type.rank), others);
}

rush_array rush_reshape(rush_array x, int32_t rank, const rush_size *shape) {
    recording r;
    if (!recording_begin(&r, "reshape", NULL, &x, 1))
        return recording_failure(&r);
    dim wanted[RANK_MAX] = {0};
    rank = import_shape(&r, rank, shape, wanted);
    infer_size(r.graph, r.operands[0], rank, wanted);
    return recording_end(&r, emit_reshape(r.graph, r.operands[0], rank, wanted));
}

rush_array rush_transpose(rush_array x, int32_t first, int32_t second) {
    recording r;
    if (!recording_begin(&r, "transpose", NULL, &x, 1))
        return recording_failure(&r);
    first = find_axis(&r, first);
    second = find_axis(&r, second);
    return recording_end(&r, emit_transpose(r.graph, r.operands[0], first, second));
}

rush_array rush_slice(rush_array x, int32_t axis, rush_size start, rush_size length) {
    recording r;
    if (!recording_begin(&r, "slice", NULL, &x, 1))
        return recording_failure(&r);
    axis = find_axis(&r, axis);
    if (!graph_failed(r.graph) && dim_is_number(start) && start < 0)
        start = size_add(r.graph, size_along(r.graph, r.operands[0], axis), start);
    const dim attrs[] = {axis, start, length, 1};
    const operation slice = {OP_SLICE, 1, SLICE_STEP + 1, r.operands, attrs, {0}, {0}};
    return recording_end(&r, trace_emit(r.trace, &slice));
}

rush_array rush_concat(const rush_array *parts, size_t count, int32_t axis) {
    recording r;
    if (!recording_begin(&r, "concat", NULL, parts, count))
        return recording_failure(&r);
    return recording_end(&r, emit_concat(r.graph, r.operands, (int)count, find_axis(&r, axis)));
}

rush_array rush_take(rush_array x, rush_array indices, int32_t axis) {
    recording r;
    if (!recording_begin(&r, "take", NULL, (rush_array[]){x, indices}, 2))
        return recording_failure(&r);
    return recording_end(&r, emit_take(r.graph, r.operands[0], r.operands[1], find_axis(&r, axis)));
}

/* Sizes. */

rush_size rush_context_size(rush_context *c, rush_size_op op, rush_size a, rush_size b) {
    if (context_status(c) != RUSH_OK)
        return 0;
    sizes *s = c->trace ? sizes_retain(c->trace->graph->sizes) : sizes_create();
    dim result = s ? size_apply(s, (size_op)op, a, b) : 0;
    status code = s ? sizes_take_error(s) : RUSH_NO_MEMORY;
    sizes_release(s);
    return context_note(c, code) == RUSH_OK ? result : 0;
}
