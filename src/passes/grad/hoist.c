/* Gradients of a loop's fixed operands that are worked out after the reverse loop. */
#include "passes/grad/hoist.h"

static bool is_transpose(value n) {
    return n->is.op == OP_PERMUTE && n->type.rank == 2 && n->is.attrs[0] == 1;
}

/* A size that the body binds may change between iterations, and so cannot be stacked. */
static bool is_known_outside(const pullback *loop, dim size) {
    bool known = dim_is_number(size);
    for (int i = 0; i < loop->is->operand_count; i++)
        for (int axis = 0; axis < loop->x[i]->type.rank; axis++)
            known = known || loop->x[i]->type.shape[axis] == size;
    return known;
}

/* Whether it is a product of matrices whose left operand and result hold less than its right one.
 */
static bool is_thin_product(graph *g, const pullback *loop, value n) {
    if (n->is.op != OP_MATMUL || n->type.rank != 2 || !is_known_outside(loop, n->type.shape[0]))
        return false;
    int64_t rows = 0;
    int64_t inner = 0;
    int64_t columns = 0;
    return size_hint(g->sizes, n->type.shape[0], &rows) &&
           size_hint(g->sizes, n->is.operands[1]->type.shape[0], &inner) &&
           size_hint(g->sizes, n->type.shape[1], &columns) &&
           (double)rows * ((double)inner + (double)columns) < (double)inner * (double)columns;
}

static bool can_hoist(graph *g, const pullback *loop, value n, int operand) {
    if (n->is.op == OP_TAKE)
        return n->is.operands[0]->is.op == OP_INPUT && n->is.operands[1]->type.rank == 0;
    return operand == 1 && is_thin_product(g, loop, n);
}

void find_hoisted_uses(graph *g, const pullback *loop, bool *hoisted, int *sources) {
    const graph *body = loop->is->regions[0];
    /* By node: the fixed operand that it is, or is the transpose of. */
    int *shows = graph_alloc(g, (size_t)body->node_count, sizeof(int));
    if (!shows)
        return;
    for (int i = 1 + (int)loop->is->attrs[WHILE_CARRIED]; i < body->input_count; i++) {
        shows[body->inputs[i]->id] = i;
        hoisted[i] = loop->wanted[i];
    }
    for (int id = 0; id < body->node_count; id++) {
        value n = body->nodes[id];
        for (int i = 0; i < n->is.operand_count; i++) {
            value x = n->is.operands[i];
            if (shows[x->id] == 0 || !gradient_passes(n, i))
                continue;
            if (is_transpose(n) && x->is.op == OP_INPUT)
                shows[id] = shows[x->id];
            else if (can_hoist(g, loop, n, i))
                sources[id] = shows[x->id];
            else
                hoisted[shows[x->id]] = false;
        }
    }
    for (int i = 0; i < body->output_count; i++)
        hoisted[shows[body->outputs[i]->id]] = false;
    for (int id = 0; id < body->node_count; id++)
        sources[id] = hoisted[sources[id]] ? sources[id] : 0;
}

static value place_rows(graph *g, const pullback *loop, value use, value gradients, value indices) {
    type whole = use->is.operands[0]->type;
    int axis = (int)use->is.attrs[0];
    dim axes[RANK_MAX];
    for (int i = 0; i < whole.rank; i++)
        axes[i] = i == axis ? 0 : i + (i < axis);
    value rows = emit_permute(g, gradients, axes);
    if (partner_of(use) == loop->is->regions[0]->inputs[0] &&
        size_equal(g->sizes, whole.shape[axis], loop->is->attrs[WHILE_TRIPS]))
        return emit_flip(g, rows, axis);
    return emit_take_gradient(g, whole, indices, axis, rows);
}

static value as_one_matrix(graph *g, value stack) {
    const dim shape[] = {size_product(g, stack->type.shape, 2), size_along(g, stack, -1)};
    return emit_reshape(g, stack, 2, shape);
}

value emit_hoisted_gradient(graph *g, const pullback *loop, value use, value gradients,
                            value partners) {
    if (use->is.op == OP_TAKE)
        return place_rows(g, loop, use, gradients, partners);
    value a = as_one_matrix(g, partners);
    value dy = as_one_matrix(g, gradients);
    if (is_transpose(use->is.operands[1]))
        return emit_matmul(g, emit_transpose(g, dy, 0, 1), a);
    return emit_matmul(g, emit_transpose(g, a, 0, 1), dy);
}
