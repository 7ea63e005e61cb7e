/* The gradient rule of matmul. */
#include "passes/grad/rule.h"

/* Counts from the end, and gives 1 for an axis that is missing. */
static dim size_from_end(graph *g, value x, int back) {
    return back > x->type.rank ? 1 : size_along(g, x, -back);
}

/* The leading axes of the result along which an operand is repeated: bit i for the i-th from the
 * end. The other operand has the full size on each of them. */
static unsigned repeated_axes(graph *g, value operand, value result) {
    unsigned axes = 0;
    for (int back = 3; back <= result->type.rank; back++)
        if (size_from_end(g, operand, back) == 1 && size_from_end(g, result, back) != 1)
            axes |= 1U << back;
    return axes;
}

/* Stacks the matrices along those axes, which are left with size 1, into taller ones. */
static value stack_rows(graph *g, value x, unsigned axes) {
    if (axes == 0 || graph_failed(g))
        return x;
    const int rank = x->type.rank;
    dim order[RANK_MAX];
    dim shape[RANK_MAX];
    int placed = 0;
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = size_along(g, x, axis);
    for (int axis = 0; axis < rank - 2; axis++)
        if (!(axes >> (rank - axis) & 1U))
            order[placed++] = axis;
    for (int axis = 0; axis < rank - 2; axis++) {
        if (axes >> (rank - axis) & 1U) {
            order[placed++] = axis;
            shape[rank - 2] = size_mul(g, shape[rank - 2], shape[axis]);
            shape[axis] = 1;
        }
    }
    for (; placed < rank; placed++)
        order[placed] = placed;
    int first = 0;
    while (first < rank - 2 && shape[first] == 1)
        first++;
    return emit_reshape(g, emit_permute(g, x, order), rank - first, shape + first);
}

static value emit_transposed(graph *g, value x) {
    return emit_transpose(g, x, -2, -1);
}

/* Whether `x` is the transpose of something, as a linear layer's weight is. */
static bool lies_transposed(value x) {
    const int rank = x->type.rank;
    dim rows = rank - 2;
    for (; x->is.op == OP_CAST || x->is.op == OP_DETACH || x->is.op == OP_PERMUTE;
         x = x->is.operands[0])
        rows = x->is.op == OP_PERMUTE ? x->is.attrs[rows] : rows;
    return rows == rank - 1;
}

/* left^T right, summed over the axes along which `operand` is repeated. Those join the depth of one
 * product, whose result lies in memory as the operand does. */
static value operand_gradient(graph *g, value operand, value result, value left, value right) {
    const unsigned axes = repeated_axes(g, operand, result);
    left = stack_rows(g, left, axes);
    right = stack_rows(g, right, axes);
    value product = lies_transposed(operand)
                        ? emit_transposed(g, emit_matmul(g, emit_transposed(g, right), left))
                        : emit_matmul(g, emit_transposed(g, left), right);
    return emit_reshape(g, product, operand->type.rank, operand->type.shape);
}

/* y = a b, so da = dy b^T and db = a^T dy. */
void grad_matmul(graph *g, const pullback *p) {
    value a = p->x[0];
    value b = p->x[1];
    if (p->wanted[1])
        p->dx[1] = operand_gradient(g, b, p->dy, a, p->dy);
    if (p->wanted[0])
        p->dx[0] = operand_gradient(g, a, p->dy, emit_transposed(g, p->dy),
                                    emit_transposed(g, emit_cast(g, b, a->type.dtype)));
}
