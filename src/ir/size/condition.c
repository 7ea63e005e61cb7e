/* Conditions on sizes: settled where they can be, and otherwise in one canonical form. */
#include "ir/size/polynomial.h"

/* Whether sign * p + shift >= 0 can be proved. */
static bool proves(sizes *s, const polynomial *p, int sign, int shift) {
    polynomial claim = polynomial_scaled(s, p, sign, shift);
    return polynomial_never_negative(s, &claim);
}

/* The terms of one sign, as positive terms, plus a constant. */
static dim side(sizes *s, const polynomial *p, int sign, int64_t constant) {
    polynomial part = {.constant = constant};
    for (int i = 0; i < p->count; i++) {
        if (p->terms[i].coefficient * sign > 0)
            polynomial_add_term(s, &part, p->terms[i].coefficient * sign, p->terms[i].monomial);
    }
    return polynomial_pack(s, &part);
}

/* Divides out the atoms that are positive and in every term, which leaves the sign as it was. */
static void cancel_positive_factor(sizes *s, polynomial *p) {
    if (p->count > 0 && p->constant == 0)
        polynomial_divide(s, p, (term){1, polynomial_positive_factor(s, p, p->terms[0].monomial)});
}

/* The condition p >= 0. */
static dim at_least_zero(sizes *s, polynomial *p) {
    if (p->count > 0) {
        polynomial_divide(s, p, (term){polynomial_content(p, 0), 1});
        /* q - 1 >= 0 is q > 0, which is also a matter of sign alone. */
        int strict = p->constant == -1;
        p->constant += strict;
        cancel_positive_factor(s, p);
        polynomial_add_term(s, p, -strict, 1);
    }
    if (proves(s, p, 1, 0))
        return 1;
    if (proves(s, p, -1, -1))
        return 0;
    dim lesser = side(s, p, -1, 0);
    dim greater = side(s, p, 1, lesser == 0 ? 0 : p->constant);
    return size_settle(s,
                       expression_intern(s, SIZE_LE, lesser == 0 ? -p->constant : lesser, greater));
}

static bool vanishes_with(sizes *s, const polynomial *p, int index, dim d) {
    polynomial replaced = polynomial_replace(s, p, index, d);
    return !replaced.lost && replaced.count == 0 && replaced.constant == 0;
}

/* min(x, y) == x says x <= y, in a form from which more can be learnt. */
static bool as_inequality(sizes *s, const polynomial *p, dim *result) {
    for (int i = 0; i < p->count; i++) {
        expression e = *expression_at(s, p->terms[i].monomial);
        if (e.op != SIZE_MIN && e.op != SIZE_LARGER)
            continue;
        bool first = vanishes_with(s, p, i, e.a);
        if (first || vanishes_with(s, p, i, e.b)) {
            bool ascending = first == (e.op == SIZE_MIN);
            *result = size_compare(s, SIZE_LE, ascending ? e.a : e.b, ascending ? e.b : e.a);
            return true;
        }
    }
    return false;
}

/* The condition p == 0. */
static dim equals_zero(sizes *s, polynomial *p) {
    /* x == m * (x // m) is x % m == 0. */
    polynomial expanded = *p;
    if (polynomial_expand_quotient(s, &expanded, false) && expanded.count < p->count)
        *p = expanded;
    cancel_positive_factor(s, p);
    if (p->count == 0)
        return p->constant == 0;
    int64_t content = polynomial_content(p, 0);
    if (p->constant % content != 0)
        return 0;
    polynomial_divide(s, p, (term){content, 1});

    if (proves(s, p, 1, -1) || proves(s, p, -1, -1))
        return 0;
    if (proves(s, p, 1, 0) && proves(s, p, -1, 0))
        return 1;
    dim result = 0;
    if (p->count == 0 || as_inequality(s, p, &result))
        return result;
    int sign = p->terms[0].coefficient > 0 ? 1 : -1;
    dim left = side(s, p, sign, 0);
    dim right = side(s, p, -sign, -sign * p->constant);
    return size_settle(s, expression_intern(s, SIZE_EQ, left, right));
}

/* For operands whose difference does not fit a polynomial. Every size does fit 64 bits. */
static dim compare_ranges(sizes *s, size_op op, dim a, dim b) {
    interval x = dim_is_number(a) ? (interval){a, a} : size_range(s, a);
    interval y = dim_is_number(b) ? (interval){b, b} : size_range(s, b);
    if (x.low > y.high || (op == SIZE_LT && x.low == y.high))
        return 0;
    if (x.high < y.low || (op == SIZE_LE && x.high == y.low))
        return op != SIZE_EQ;
    return size_settle(s, expression_opaque(s, op, a, b));
}

dim size_compare(sizes *s, size_op op, dim a, dim b) {
    if (a == b)
        return op != SIZE_LT;
    polynomial p = polynomial_difference(s, b, a);
    polynomial_add_term(s, &p, op == SIZE_LT ? -1 : 0, 1);
    if (p.lost)
        return compare_ranges(s, op, a, b);
    return op == SIZE_EQ ? equals_zero(s, &p) : at_least_zero(s, &p);
}

static bool is_condition(const sizes *s, dim d) {
    size_op op = expression_at(s, d)->op;
    return op >= SIZE_EQ && op <= SIZE_NOT;
}

dim size_truth(sizes *s, dim d) {
    if (dim_is_number(d))
        return d != 0;
    return is_condition(s, d) ? d : size_negate(s, size_compare(s, SIZE_EQ, d, 0));
}

dim size_negate(sizes *s, dim condition) {
    if (dim_is_number(condition))
        return !condition;
    expression e = *expression_at(s, condition);
    switch (e.op) {
    case SIZE_NOT: return e.a;
    case SIZE_LE: return size_compare(s, SIZE_LT, e.b, e.a);
    case SIZE_LT: return size_compare(s, SIZE_LE, e.b, e.a);
    case SIZE_EQ: return size_settle(s, expression_intern(s, SIZE_NOT, condition, 0));
    default: {
        dim first = size_negate(s, e.a);
        return size_connect(s, e.op == SIZE_AND ? SIZE_OR : SIZE_AND, first, size_negate(s, e.b));
    }
    }
}

static bool is_connective(const sizes *s, dim d) {
    return expression_is(s, d, SIZE_AND) || expression_is(s, d, SIZE_OR);
}

dim size_connect(sizes *s, size_op op, dim a, dim b) {
    dim decisive = op == SIZE_OR;
    if (a == decisive || b == decisive)
        return decisive;
    if (dim_is_number(a) || a == b)
        return b;
    if (dim_is_number(b))
        return a;
    if (!is_connective(s, a) && size_negate(s, a) == b)
        return decisive;
    bool ordered = expression_compare(s, a, b) < 0;
    return size_settle(s, expression_intern(s, op, ordered ? a : b, ordered ? b : a));
}
