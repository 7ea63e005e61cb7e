/* Plans a matmul: brings its operands' layouts to a batch of products. */
#include "cpu/dense.h"

#include "cpu/deep_product.h"
#include "cpu/narrow.h"
#include "cpu/streamed_product.h"
#include "cpu/turned_product.h"
#include "cpu/wide.h"

static weight_layout matrix_layout(const layout *b) {
    const int64_t depth = b->shape[b->rank - 2];
    const int64_t columns = b->shape[b->rank - 1];
    /* The stride of an axis of size 1 means nothing, so it is given the one that kernels like. */
    return (weight_layout){.count = 1,
                           .channels = depth,
                           .taps = 1,
                           .columns = columns,
                           .channel_stride = depth == 1 ? 1 : b->strides[b->rank - 2],
                           .column_stride = columns == 1 ? depth : b->strides[b->rank - 1]};
}

status prepare_matmul(const kernel_table *kernels, value n, arena *lasting, prepared *result) {
    (void)lasting;
    *result = (prepared){0};
    if (has_narrow_weights(n))
        return prepare_narrow_matmul(kernels, n, result);
    const constant *c = constant_weights(n);
    if (!c || narrows_weights(n))
        return RUSH_OK;
    for (int axis = 0; axis < c->layout.rank - 2; axis++)
        if (c->layout.shape[axis] > 1 && c->layout.strides[axis] != 0)
            return RUSH_OK;
    const weight_layout l = matrix_layout(&c->layout);
    /* Panels of so few columns would be mostly zeros. */
    if (l.columns <= kernels->dense->lanes / 4 && l.channel_stride == 1)
        return RUSH_OK;
    return prepare_panels(kernels->dense, c, &l, result);
}

bool matmul_takes_packed_right(const kernel_table *kernels, value n) {
    /* A larger matrix streams from memory in each iteration, packed or not. */
    enum { ELEMENTS_MAX = 1 << 23 };
    if (node_main(n)->is.op != OP_MATMUL || narrows_weights(n))
        return false;
    const graph *fused = n->is.regions[0];
    const type *b = &n->is.operands[1]->type;
    if (b->dtype != RUSH_F32 || b->rank != 2 ||
        (fused && region_uses(fused, fused->inputs[1]) != 1))
        return false;
    return b->shape[0] > 0 && b->shape[1] >= kernels->dense->lanes &&
           b->shape[0] <= ELEMENTS_MAX / b->shape[1];
}

size_t matmul_pack_right(const kernel_table *kernels, const tensor *matrix, void *packed) {
    const dense_kernels *k = kernels->dense;
    const weight_layout l = matrix_layout(&matrix->layout);
    if (packed)
        pack_weights(k, &l, matrix->data, 0, l.channels, l.columns, packed,
                     panel_width(k, l.columns));
    return (size_t)packed_floats(k, l.channels, l.columns) * sizeof(float);
}

/* The stride of an operand along an axis of the result. */
static int64_t batch_stride(const layout *operand, const layout *result, int axis) {
    int own = axis - (result->rank - operand->rank);
    return own < 0 || operand->shape[own] == 1 ? 0 : operand->strides[own];
}

/* The batch axes that share the right operand become rows, as far as the left one's strides allow.
 */
static void find_batch(product *p, const layout *a, const layout *b, const layout *c) {
    int axes = c->rank - 2;
    for (; axes > 0; axes--) {
        int64_t stride = batch_stride(a, c, axes - 1);
        if (c->shape[axes - 1] == 1)
            continue;
        if (batch_stride(b, c, axes - 1) != 0 || (p->rows > 1 && stride != p->rows * p->a_stride))
            break;
        if (p->rows == 1)
            p->a_stride = stride;
        p->rows *= c->shape[axes - 1];
    }
    int64_t c_stride = layout_count(c);
    for (int axis = 0; axis < axes; axis++) {
        c_stride /= c->shape[axis];
        if (c->shape[axis] > 1)
            p->batch[p->batch_rank++] = (batch_axis){.size = c->shape[axis],
                                                     .a_stride = batch_stride(a, c, axis),
                                                     .b_stride = batch_stride(b, c, axis),
                                                     .c_stride = c_stride};
    }
}

static product describe(const view *a, const view *b, const view *c) {
    const layout *left = &a->layout;
    product p = {.rows = left->shape[left->rank - 2],
                 .columns = c->layout.shape[c->layout.rank - 1],
                 .depth = left->shape[left->rank - 1],
                 .a = place_of(a),
                 .a_stride = left->strides[left->rank - 2],
                 .b = place_of(b),
                 .b_layout = matrix_layout(&b->layout),
                 .c = place_of(c)};
    p.c_stride = p.columns;
    find_batch(&p, left, &b->layout, &c->layout);
    return p;
}

/* In f32, keeping a column-major matrix so. */
static view plan_floats(planning *p, const view *b) {
    const layout *l = &b->layout;
    if (l->dtype == RUSH_F32)
        return *b;
    uint8_t order[RANK_MAX];
    for (int axis = 0; axis < l->rank; axis++)
        order[axis] = (uint8_t)axis;
    if (l->strides[l->rank - 2] == 1) {
        order[l->rank - 2] = (uint8_t)(l->rank - 1);
        order[l->rank - 1] = (uint8_t)(l->rank - 2);
    }
    return plan_dense(p, b, RUSH_F32, order);
}

static void plan_narrow_matmul(planning *p, const narrow_tile *t) {
    const step *s = p->step;
    view a = s->operands[0];
    if (a.layout.shape[a.layout.rank - 1] > 1 && a.layout.strides[a.layout.rank - 1] != 1)
        a = plan_dense(p, &a, RUSH_F32, NULL);
    const view c = plan_result(p, RUSH_F32, NULL);
    product what = describe(&a, &s->operands[1], &c);
    what.packed = s->prepared.state != NULL;
    if (what.packed)
        what.b = (place){.fixed = s->prepared.state};
    what.finishing = plan_finishing(p, &c, NULL);
    plan_narrow_product(
        p, &(narrow_product){.of = what, .tile = t, .narrows = narrows_weights(s->node)});
    plan_finish(p, &c);
}

void plan_matmul(planning *p) {
    const step *s = p->step;
    view a = s->operands[0];
    const dtype weights =
        narrows_weights(s->node) ? (dtype)s->attrs[0] : s->operands[1].layout.dtype;
    const narrow_tile *narrow =
        narrow_tile_for(p->kernels, a.layout.dtype, weights, a.layout.shape[a.layout.rank - 1]);
    if (narrow) {
        plan_narrow_matmul(p, narrow);
        return;
    }
    if (!computes_in_f32(a.layout.dtype)) {
        const dtype wide = a.layout.dtype == RUSH_F64 ? RUSH_F64 : RUSH_I64;
        a = plan_dense(p, &a, wide, NULL);
        const view b = plan_dense(p, &s->operands[1], wide, NULL);
        const view c = plan_result(p, wide, NULL);
        const product what = describe(&a, &b, &c);
        plan_wide_product(p, &what, wide);
        plan_finish(p, &c);
        return;
    }

    const int last = a.layout.rank - 1;
    a = plan_floats(p, &a);
    const bool by_rows = a.layout.shape[last] <= 1 || a.layout.strides[last] == 1;
    const bool transposed =
        !by_rows && a.layout.shape[last - 1] > 1 && a.layout.strides[last - 1] == 1;
    if (!by_rows && !transposed)
        a = plan_dense(p, &a, RUSH_F32, NULL);
    const view b = plan_floats(p, &s->operands[1]);
    const view c = plan_result(p, RUSH_F32, NULL);
    product what = describe(&a, &b, &c);
    if (transposed) {
        what.transposed = true;
        what.a_stride = a.layout.strides[last];
    }
    if (s->prepared.state)
        what.b = (place){.fixed = s->prepared.state};
    what.packed = s->prepared.state || s->prepared.right_is_packed;
    what.repeats = s->prepared.repeats;
    what.finishing = plan_finishing(p, &c, NULL);
    if (product_is_deep(&what))
        plan_deep_product(p, &what);
    else if (product_is_streamed(p->kernels->dense, &what))
        plan_streamed_product(p, &what);
    else if (product_is_turned(p->kernels->dense, &what))
        plan_turned_product(p, &what);
    else
        plan_product(p, &what);
    plan_finish(p, &c);
}
