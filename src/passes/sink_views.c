/* Moves reshapes and permutes below the elementwise nodes that read them, so that those nodes meet
 * what computed the operand and can be fused with it: f(view(x), y) is view(f(x, unview(y))). */
#include "passes/passes.h"
#include "passes/views.h"

enum { ELEMENTWISE_OPERANDS_MAX = 3 };

/* Views that can be undone: permute(reshape(source)), either of which may be missing. A reshape of
 * a permute usually copies, so it is sunk alone, and undoing it on other operands costs nothing. */
typedef struct peeled {
    value permute, reshape, source;
} peeled;

static peeled peel(value v) {
    peeled p = {.source = v};
    if (p.source->is.op == OP_PERMUTE) {
        p.permute = p.source;
        p.source = p.source->is.operands[0];
    }
    if (p.source->is.op == OP_RESHAPE) {
        p.reshape = p.source;
        p.source = p.source->is.operands[0];
    }
    return p;
}

static void running_products(sizes *table, const type *t, dim *products) {
    products[0] = 1;
    for (int axis = 0; axis < t->rank; axis++)
        products[axis + 1] =
            size_apply(table, SIZE_MUL, products[axis], size_simplify(table, t->shape[axis]));
}

static int index_of(const dim *list, int count, dim wanted) {
    for (int i = 0; i < count; i++)
        if (list[i] == wanted)
            return i;
    return -1;
}

/* `shape`, of the reshape's rank, broadcasts to its result. Finds the shape in which the same
 * elements broadcast to its source, which exists if each run of full axes starts and ends where an
 * axis of the source does. */
static bool shape_before_reshape(sizes *table, value reshape, const dim *shape, dim *before) {
    const type *result = &reshape->type;
    const type *source = &reshape->is.operands[0]->type;
    dim result_products[RANK_MAX + 1];
    dim source_products[RANK_MAX + 1];
    running_products(table, result, result_products);
    running_products(table, source, source_products);
    if (result_products[result->rank] == 0)
        return false;
    for (int axis = 0; axis < source->rank; axis++)
        before[axis] = 1;
    for (int axis = 0; axis < result->rank; axis++) {
        if (size_equal(table, shape[axis], 1))
            continue;
        int start = index_of(source_products, source->rank + 1, result_products[axis]);
        while (axis + 1 < result->rank &&
               size_equal(table, shape[axis + 1], result->shape[axis + 1]))
            axis++;
        int end = index_of(source_products, source->rank + 1, result_products[axis + 1]);
        if (start < 0 || end < start)
            return false;
        for (int i = start; i < end; i++)
            before[i] = source->shape[i];
    }
    return true;
}

/* What broadcasts to the source as `x` does to the view, or NULL. */
static value undo_views(rewriter *r, const peeled *p, value x) {
    value outer = p->permute ? p->permute : p->reshape;
    if (x == outer)
        return p->source;
    if (x->type.rank == 0)
        return x;
    x = make_rank(r, x, outer->type.rank);
    if (p->permute) {
        dim inverse[RANK_MAX] = {0};
        for (int axis = 0; axis < outer->type.rank; axis++)
            inverse[p->permute->is.attrs[axis]] = axis;
        x = make_permute(r, x, inverse);
    }
    if (!p->reshape || graph_failed(r->to))
        return x;
    dim shape[RANK_MAX];
    if (!shape_before_reshape(r->to->sizes, p->reshape, x->type.shape, shape))
        return NULL;
    return make_reshape(r, x, p->source->type.rank, shape);
}

static value sink_below(rewriter *r, value n, const peeled *p) {
    value operands[ELEMENTWISE_OPERANDS_MAX];
    for (int i = 0; i < n->is.operand_count; i++) {
        operands[i] = undo_views(r, p, r->map[n->is.operands[i]->id]);
        if (!operands[i])
            return NULL;
    }
    value result = graph_copy_node(r->to, n, operands, NULL);
    if (p->reshape)
        result = make_reshape(r, result, p->reshape->type.rank, p->reshape->type.shape);
    return p->permute ? make_permute(r, result, p->permute->is.attrs) : result;
}

static bool is_movable_view(value v) {
    return v->is.op == OP_RESHAPE || v->is.op == OP_PERMUTE;
}

/* Whether only elementwise nodes read `v`, and only `v` reads the kernel's result that it views. */
static bool ends_open_chain(const rewriter *r, const int *elementwise_uses, value v) {
    if (elementwise_uses[v->id] != r->uses[v->id])
        return false;
    while (is_movable_view(v)) {
        v = v->is.operands[0];
        if (r->uses[v->id] != 1)
            return false;
    }
    op_family family = op_table[v->is.op].family;
    return family == FAMILY_ELEMENTWISE || family == FAMILY_MATMUL || family == FAMILY_CONVOLUTION;
}

/* Of several views, that of the latest source is sunk, since the others' are already in memory. */
static value sink_into_node(rewriter *r, const int *elementwise_uses, value n) {
    value latest = NULL;
    int latest_source = -1;
    for (int i = 0; i < n->is.operand_count; i++) {
        value x = n->is.operands[i];
        int source = peel(r->map[x->id]).source->id;
        if (same_shape(&x->type, &n->type) && source > latest_source &&
            ends_open_chain(r, elementwise_uses, x)) {
            latest = r->map[x->id];
            latest_source = source;
        }
    }
    if (!latest || !is_movable_view(latest))
        return NULL;
    peeled p = peel(latest);
    return sink_below(r, n, &p);
}

void sink_views(rewriter *r) {
    int *elementwise_uses = rewriter_alloc(r, (size_t)r->from->node_count, sizeof(int));
    if (!elementwise_uses)
        return;
    for (int id = 0; id < r->from->node_count; id++) {
        value n = r->from->nodes[id];
        for (int i = 0; r->live[id] && node_is_elementwise(n) && i < n->is.operand_count; i++)
            elementwise_uses[n->is.operands[i]->id]++;
    }
    for (value n; (n = rewriter_next(r));) {
        value made = NULL;
        if (node_is_elementwise(n) && !n->order)
            made = sink_into_node(r, elementwise_uses, n);
        else if (n->is.op == OP_RESHAPE)
            made = make_reshape(r, *rewriter_operands(r, n), n->type.rank, n->type.shape);
        else if (n->is.op == OP_PERMUTE)
            made = make_permute(r, *rewriter_operands(r, n), n->is.attrs);
        r->map[n->id] = made ? made : rewriter_copy(r, n);
    }
}
