/* Applying an operator to sizes, and bringing a size up to date with the guards. */
#include "ir/size/polynomial.h"

static dim fold(sizes *s, size_op op, int64_t a, int64_t b) {
    int64_t result = 0;
    if (size_fold(op, a, b, &result) && dim_is_number(result))
        return result;
    if (b == 0)
        return sizes_fail(s, RUSH_ARITHMETIC_ERROR, "a size is divided by zero");
    return sizes_fail(s, RUSH_INVALID, "a size overflows 64 bits");
}

static bool is_opaque(const sizes *s, dim d) {
    return !dim_is_number(d) && expression_at(s, d)->opaque;
}

static dim arithmetic(sizes *s, size_op op, dim a, dim b) {
    dim identity = op == SIZE_MUL;
    if (b == identity)
        return a;
    if (a == identity && op != SIZE_SUB)
        return b;
    /* Multiplying out would copy what is already too large into every term. */
    if (op == SIZE_MUL && (is_opaque(s, a) || is_opaque(s, b)))
        return size_settle(s, expression_opaque(s, op, a, b));
    polynomial p = polynomial_of(s, a);
    if (op == SIZE_MUL)
        p = polynomial_product(s, &p, b);
    else
        polynomial_add(s, &p, (term){op == SIZE_ADD ? 1 : -1, 1}, b);
    return p.lost ? size_settle(s, expression_opaque(s, op, a, b)) : polynomial_finish(s, &p);
}

static dim extreme(sizes *s, size_op op, dim a, dim b) {
    if (size_compare(s, SIZE_LE, a, b) == 1)
        return op == SIZE_MIN ? a : b;
    if (size_compare(s, SIZE_LE, b, a) == 1)
        return op == SIZE_MIN ? b : a;
    bool ordered = expression_compare(s, a, b) < 0;
    return size_settle(s, expression_intern(s, op, ordered ? a : b, ordered ? b : a));
}

static dim combine_expressions(sizes *s, size_op op, dim a, dim b) {
    switch (op) {
    case SIZE_ADD:
    case SIZE_SUB:
    case SIZE_MUL: return arithmetic(s, op, a, b);
    case SIZE_DIV: return size_divide(s, a, b);
    case SIZE_MOD: return size_modulo(s, a, b);
    case SIZE_MIN:
    case SIZE_LARGER: return extreme(s, op, a, b);
    case SIZE_AND:
    case SIZE_OR: a = size_truth(s, a); return size_connect(s, op, a, size_truth(s, b));
    case SIZE_NOT: return size_negate(s, size_truth(s, a));
    default: return size_compare(s, op, a, b);
    }
}

dim size_combine(sizes *s, size_op op, dim a, dim b) {
    if (sizes_failed(s))
        return 0;
    if (dim_is_number(a) && dim_is_number(b))
        return fold(s, op, a, b);
    dim result = combine_expressions(s, op, a, b);
    return sizes_failed(s) ? 0 : result;
}

dim size_simplify(sizes *s, dim d) {
    if (dim_is_number(d))
        return d;
    if (!size_is_valid(s, d))
        return sizes_fail(s, RUSH_INVALID, "a size is too negative, or belongs to another graph");
    if (sizes_failed(s))
        return 0;
    const expression *e = expression_at(s, d);
    if (e->simplified_epoch == s->epoch)
        return e->simplified;

    dim result = 0;
    if (e->op == SIZE_SYMBOL) {
        dim replacement = s->symbols[e->a].replacement;
        result = replacement == d ? size_settle(s, d) : size_simplify(s, replacement);
    } else {
        size_op op = e->op;
        dim b = e->b;
        dim a = size_simplify(s, e->a);
        result = size_combine(s, op, a, size_simplify(s, b));
    }
    if (sizes_failed(s))
        return 0;
    expression_at(s, d)->simplified = result;
    expression_at(s, d)->simplified_epoch = s->epoch;
    return result;
}

dim size_apply(sizes *s, size_op op, dim a, dim b) {
    if ((unsigned)op >= SIZE_OP_COUNT)
        return sizes_fail(s, RUSH_INVALID, "there is no such operator on sizes");
    a = size_simplify(s, a);
    return size_combine(s, op, a, op == SIZE_NOT ? 0 : size_simplify(s, b));
}
