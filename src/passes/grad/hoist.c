/* Gradients of a loop's fixed operands that are worked out after the reverse loop. */
#include "passes/grad/hoist.h"

static bool is_transpose(value n) {
    return n->is.op == OP_PERMUTE && n->type.rank == 2 && n->is.attrs[0] == 1;
}

/* A size that the body binds may change between iterations. */
static bool is_known_outside(const pullback *loop, dim size) {
    bool known = dim_is_number(size);
    for (int i = 0; i < loop->is->operand_count; i++)
        for (int axis = 0; axis < loop->x[i]->type.rank; axis++)
            known = known || loop->x[i]->type.shape[axis] == size;
    return known;
}

/* The axes of a use's partner that count its rows. */
static int row_axes(value use) {
    return partner_of(use)->type.rank - (use->is.op == OP_MATMUL);
}

static dim row_count(graph *g, value use) {
    return size_product(g, partner_of(use)->type.shape, row_axes(use));
}

static bool has_steady_rows(const pullback *loop, value use) {
    for (int axis = 0; axis < row_axes(use); axis++)
        if (!is_known_outside(loop, partner_of(use)->type.shape[axis]))
            return false;
    return true;
}

/* Whether what an iteration would stack is less than the operand. Rows whose count varies are taken
 * to be few: the work of an iteration must follow them. */
static bool has_few_rows(graph *g, const pullback *loop, value use) {
    int64_t rows = 0;
    if (!has_steady_rows(loop, use) || !size_hint(g->sizes, row_count(g, use), &rows) || rows <= 1)
        return true;
    int64_t inner = 0;
    int64_t columns = 0;
    if (use->is.op == OP_TAKE)
        return !size_hint(g->sizes, size_along(g, use->is.operands[0], (int)use->is.attrs[0]),
                          &inner) ||
               rows < inner;
    const dim *matrix = use->is.operands[1]->type.shape;
    return size_hint(g->sizes, matrix[0], &inner) && size_hint(g->sizes, matrix[1], &columns) &&
           (double)rows * ((double)inner + (double)columns) < (double)inner * (double)columns;
}

static bool can_hoist(graph *g, const pullback *loop, value n, int operand) {
    bool takes_rows = n->is.op == OP_TAKE && n->is.operands[0]->is.op == OP_INPUT;
    bool multiplies = n->is.op == OP_MATMUL && operand == 1 && n->is.operands[1]->type.rank == 2;
    return (takes_rows || multiplies) && has_few_rows(g, loop, n);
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

/* The gradient of a take, with one axis for its indices, which comes first. */
static value taken_rows_first(graph *g, value use, value gradient) {
    type whole = use->is.operands[0]->type;
    int axis = (int)use->is.attrs[0];
    dim shape[RANK_MAX];
    dim axes[RANK_MAX];
    for (int i = 0; i < whole.rank; i++) {
        shape[i] = i == axis ? row_count(g, use) : whole.shape[i];
        axes[i] = i == 0 ? axis : i - (i <= axis);
    }
    value rows = emit_reshape(g, gradient, whole.rank, shape);
    return axis == 0 ? rows : emit_permute(g, rows, axes);
}

void stack_hoisted_use(loop_builder *reverse, const pullback *loop, value use, value gradient,
                       value partner) {
    graph *g = reverse->body;
    dim rows = row_count(g, use);
    dim total = has_steady_rows(loop, use) ? size_mul(g, loop->is->attrs[WHILE_TRIPS], rows)
                                           : size_found_later(g);
    if (use->is.op == OP_TAKE) {
        loop_join(reverse, taken_rows_first(g, use, gradient), total);
        loop_join(reverse, emit_reshape(g, partner, 1, &rows), total);
        return;
    }
    const dim *matrix = use->is.operands[1]->type.shape;
    loop_join(reverse, emit_reshape(g, gradient, 2, (dim[]){rows, matrix[1]}), total);
    loop_join(reverse, emit_reshape(g, partner, 2, (dim[]){rows, matrix[0]}), total);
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

value emit_hoisted_gradient(graph *g, const pullback *loop, value use, value gradients,
                            value partners) {
    if (use->is.op == OP_TAKE)
        return place_rows(g, loop, use, gradients, partners);
    if (is_transpose(use->is.operands[1]))
        return emit_matmul(g, emit_transpose(g, gradients, 0, 1), partners);
    return emit_matmul(g, emit_transpose(g, partners, 0, 1), gradients);
}
