/* Local rewrites that leave less to compute. Each rule sees operands that are already simplified,
 * and returns NULL if it has nothing better than the node as it is. */
#include "passes/idioms.h"
#include "passes/masks.h"
#include "passes/passes.h"
#include "passes/views.h"

#include <math.h>

static value emit_like(rewriter *r, value n, const value *operands, int count, const dim *attrs) {
    operation what = n->is;
    what.operands = operands;
    what.operand_count = count;
    what.attrs = attrs;
    return rewriter_emit(r, &what);
}

static value simplify_view(rewriter *r, value n, value x) {
    switch (n->is.op) {
    case OP_RESHAPE: return make_reshape(r, x, n->type.rank, n->type.shape);
    case OP_PERMUTE: return make_permute(r, x, n->is.attrs);
    case OP_EXPAND: return make_expand(r, x, n->type.rank, n->type.shape);
    default: return make_slice(r, x, n->is.attrs);
    }
}

/* Whether every value of `from` is a value of `to`, among dtypes of one kind or from bool. */
static bool widens(dtype from, dtype to) {
    if (from == RUSH_BOOL)
        return true;
    return dtype_is_float(from) == dtype_is_float(to) && dtype_size(from) < dtype_size(to);
}

static value simplify_cast(rewriter *r, value n, value x) {
    if (x->is.op == OP_CAST && widens(x->is.operands[0]->type.dtype, x->type.dtype))
        x = x->is.operands[0];
    return x->type.dtype == n->type.dtype ? x : emit_like(r, n, &x, 1, n->is.attrs);
}

/* Whether `x op other` is x for every x. Among floats the neutral addend is -0, since -0 + 0 is 0.
 */
static bool is_neutral(opcode op, value other) {
    double c = 0;
    if (!value_as_real(other, &c))
        return false;
    dtype t = other->type.dtype;
    switch (op) {
    case OP_MUL:
    case OP_DIV:
    case OP_POW: return c == 1;
    case OP_ADD: return c == 0 && (!dtype_is_float(t) || signbit(c));
    case OP_SUB:
    case OP_OR:
    case OP_XOR: return c == 0 && !signbit(c);
    case OP_AND: return c == (t == RUSH_BOOL ? 1 : -1);
    default: return false;
    }
}

/* The result may be smaller than the node's, and broadcast to it. */
static value simplify_arithmetic(rewriter *r, value n, const value *x) {
    opcode op = n->is.op;
    double condition = 0;
    if (op == OP_COPY)
        return x[0];
    if (op == OP_CAST)
        return simplify_cast(r, n, x[0]);
    if (op == OP_RELU) {
        const value operands[] = {x[0], graph_integer(r->to, n->type.dtype, 0)};
        return rewriter_emit(r, &(operation){OP_MAX, 2, 0, operands, NULL, {0}, {0}});
    }
    if (op == OP_WHERE && value_as_real(x[0], &condition))
        return x[condition != 0 ? 1 : 2];
    if (n->is.operand_count == 2 && is_neutral(op, x[1]))
        return x[0];
    if (op_has(op, OP_COMMUTES) && is_neutral(op, x[0]))
        return x[1];
    value made = graph_copy_node(r->to, n, x, NULL);
    value idiom = graph_failed(r->to) ? NULL : recognize_idiom(r, made);
    return idiom ? idiom : made;
}

static bool may_be_empty(const rewriter *r, const type *t) {
    for (int axis = 0; axis < t->rank; axis++)
        if (size_apply(r->to->sizes, SIZE_LT, 0, t->shape[axis]) != 1)
            return true;
    return false;
}

/* Computes on what its operands repeat, and repeats the result. An expansion to nothing has to stay
 * ahead of an operator that may fail, which would otherwise meet values that it never met. */
static value simplify_elementwise(rewriter *r, value n, value *x) {
    if (n->order)
        return NULL;
    if (!node_may_fail(n) || !may_be_empty(r, &n->type))
        for (int i = 0; i < n->is.operand_count; i++)
            x[i] = unexpanded(x[i]);
    return make_expand(r, simplify_arithmetic(r, n, x), n->type.rank, n->type.shape);
}

static value simplify_concat(rewriter *r, value n, value *parts) {
    int kept = 0;
    for (int i = 0; i < n->is.operand_count; i++)
        if (parts[i]->type.shape[n->is.attrs[0]] != 0)
            parts[kept++] = parts[i];
    if (kept <= 1)
        return parts[0];
    return kept < n->is.operand_count ? emit_like(r, n, parts, kept, n->is.attrs) : NULL;
}

static bool all_zero(const dim *dims, int count) {
    for (int i = 0; i < count; i++)
        if (dims[i] != 0)
            return false;
    return true;
}

/* A convolution pads with zeros itself, but only around a picture that is not empty. */
static value simplify_conv(rewriter *r, value n, value *x) {
    enum { PAD_HEIGHT = 4 };
    const operation *pad = &x[0]->is;
    double fill = 1;
    if (pad->op != OP_PAD || !value_as_real(pad->operands[1], &fill) || fill != 0 ||
        !all_zero(pad->attrs, PAD_HEIGHT) || !dims_are_numbers(pad->attrs, pad->attr_count))
        return NULL;
    const type picture = {.rank = 2, .shape = pad->operands[0]->type.shape + 2};
    if (may_be_empty(r, &picture))
        return NULL;
    dim attrs[CONV_ATTRS];
    for (int i = 0; i < CONV_ATTRS; i++)
        attrs[i] = n->is.attrs[i];
    for (int axis = 0; axis < 2; axis++) {
        const dim *amounts = &pad->attrs[PAD_HEIGHT + 2 * axis];
        dim *before = &attrs[CONV_BEFORE + axis];
        dim *after = &attrs[CONV_AFTER + axis];
        *before = size_apply(r->to->sizes, SIZE_ADD, *before, amounts[0]);
        *after = size_apply(r->to->sizes, SIZE_ADD, *after, amounts[1]);
    }
    x[0] = pad->operands[0];
    return emit_like(r, n, x, 2, attrs);
}

/* Narrow weights that the back end would multiply no faster are widened, so that constant ones are
 * widened only once. */
static value widen_weights(rewriter *r, value n, value *x) {
    const target *t = r->target;
    const dtype own = x[1]->type.dtype;
    if (!is_narrow_pair(x[0]->type.dtype, own) || !t || !t->multiplies_narrow ||
        t->multiplies_narrow(t, n, own))
        return NULL;
    x[1] = rewriter_emit(r, &(operation){OP_CAST, 1, 1, &x[1], (dim[]){RUSH_F32}, {0}, {0}});
    return emit_like(r, n, x, 2, n->is.attrs);
}

static value emit_pair(rewriter *r, opcode op, value a, value b) {
    return rewriter_emit(r,
                         &(operation){.op = op, .operand_count = 2, .operands = (value[]){a, b}});
}

static value spell_channel_affine(rewriter *r, const value *x) {
    const int rank = x[0]->type.rank - 1;
    dim column[RANK_MAX] = {x[0]->type.shape[1]};
    for (int axis = 1; axis < rank; axis++)
        column[axis] = 1;
    value scale = make_reshape(r, x[2], rank, column);
    value shift = emit_pair(r, OP_SUB, x[3], emit_pair(r, OP_MUL, x[1], x[2]));
    shift = make_reshape(r, shift, rank, column);
    return emit_pair(r, OP_ADD, emit_pair(r, OP_MUL, x[0], scale), shift);
}

/* A matrix repeated along leading axes is the matrix, which can then be packed once. */
static value simplify_matmul(rewriter *r, value n, value *x) {
    value source = unexpanded(x[1]);
    const type *t = &source->type;
    const dim *matrix = x[1]->type.shape + x[1]->type.rank - 2;
    if (x[1]->type.rank == 2 || t->rank < 2 || t->shape[t->rank - 2] != matrix[0] ||
        t->shape[t->rank - 1] != matrix[1])
        return NULL;
    for (int axis = 0; axis < t->rank - 2; axis++)
        if (t->shape[axis] != 1)
            return NULL;
    x[1] = make_reshape(r, source, 2, matrix);
    return make_expand(r, emit_like(r, n, x, 2, n->is.attrs), n->type.rank, n->type.shape);
}

/* The [B, G, 1, S, D] of which `v` is [B, G * R, S, D] with each head repeated, or NULL. */
static value repeated_heads(value v) {
    if (v->is.op != OP_RESHAPE || v->is.operands[0]->is.op != OP_EXPAND)
        return NULL;
    const type *wide = &v->is.operands[0]->type;
    value source = unexpanded(v->is.operands[0]);
    if (wide->rank != 5)
        return NULL;
    const dim *s = v->type.shape;
    const dim narrow[] = {s[0], wide->shape[1], 1, s[2], s[3]};
    const dim repeated[] = {s[0], wide->shape[1], wide->shape[2], s[2], s[3]};
    bool matches = same_shape(&source->type, &(type){.rank = 5, .shape = narrow}) &&
                   same_shape(wide, &(type){.rank = 5, .shape = repeated});
    return matches && dims_are_numbers(&repeated[1], 2) ? source : NULL;
}

static value simplify_attention(rewriter *r, value n, value *x) {
    value keys = repeated_heads(x[1]);
    value values = repeated_heads(x[2]);
    if (keys && values && keys->type.shape[1] == values->type.shape[1]) {
        for (int i = 1; i <= 2; i++) {
            const dim *s = x[i]->type.shape;
            const dim grouped[] = {s[0], keys->type.shape[1], s[2], s[3]};
            x[i] = make_reshape(r, i == 1 ? keys : values, 4, grouped);
        }
    }
    int count = n->is.operand_count;
    for (int i = ATTENTION_MASK; i < count; i++)
        x[i] = unexpanded(x[i]);
    if (count == ATTENTION_MASK + 1 && mask_is_idle(r->to->sizes, x[ATTENTION_MASK]))
        count--;
    return emit_like(r, n, x, count, n->is.attrs);
}

static value simplify_node(rewriter *r, value n) {
    value *x = rewriter_operands(r, n);
    if (n->is.op == OP_DETACH && !n->order)
        return x[0];
    if (node_is_elementwise(n))
        return simplify_elementwise(r, n, x);
    if (op_table[n->is.op].family == FAMILY_VIEW)
        return simplify_view(r, n, x[0]);
    if (n->is.op == OP_CHANNEL_AFFINE)
        return spell_channel_affine(r, x);
    if (n->order)
        return NULL;
    value widened = n->is.op == OP_MATMUL || n->is.op == OP_CONV ? widen_weights(r, n, x) : NULL;
    if (widened)
        return widened;
    switch (n->is.op) {
    case OP_CONCAT: return simplify_concat(r, n, x);
    case OP_PAD: return all_zero(n->is.attrs, n->is.attr_count) ? x[0] : NULL;
    case OP_CONV: return simplify_conv(r, n, x);
    case OP_MATMUL: return simplify_matmul(r, n, x);
    case OP_ATTENTION: return simplify_attention(r, n, x);
    default: return NULL;
    }
}

static bool is_settled_guard(const rewriter *r, value n) {
    double holds = 0;
    return n->is.op == OP_GUARD &&
           value_as_real(unexpanded(r->map[n->is.operands[0]->id]), &holds) && holds != 0;
}

void simplify(rewriter *r) {
    for (value n; (n = rewriter_next(r));) {
        if (is_settled_guard(r, n))
            continue;
        value simpler = simplify_node(r, n);
        r->map[n->id] = simpler ? simpler : rewriter_copy(r, n);
    }
}
