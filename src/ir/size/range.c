/* Bounding sizes: interval arithmetic, and proofs that a polynomial is never negative. */
#include "ir/size/polynomial.h"

/* How many quotients, minima and the like one proof may look inside. */
enum { PROOF_DEPTH = 5 };

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static bool is_infinite(int64_t bound) {
    return bound == INT64_MIN || bound == INT64_MAX;
}

/* Keeps each infinity at its own end. */
static interval between(int64_t low, int64_t high) {
    return (interval){smaller(low, INT64_MAX - 1), larger(high, INT64_MIN + 1)};
}

interval interval_of(int64_t number) {
    return between(number, number);
}

interval interval_intersect(interval x, interval y) {
    return (interval){larger(x.low, y.low), smaller(x.high, y.high)};
}

static int64_t add_bounds(int64_t a, int64_t b) {
    if (is_infinite(a) || is_infinite(b))
        return is_infinite(a) ? a : b;
    int64_t sum = 0;
    if (__builtin_add_overflow(a, b, &sum))
        return a < 0 ? INT64_MIN : INT64_MAX;
    return sum;
}

interval interval_add(interval x, interval y) {
    return between(add_bounds(x.low, y.low), add_bounds(x.high, y.high));
}

static int64_t multiply_bounds(int64_t a, int64_t b) {
    int64_t product = 0;
    if (a == 0 || b == 0)
        return 0;
    if (is_infinite(a) || is_infinite(b) || __builtin_mul_overflow(a, b, &product))
        return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
    return product;
}

/* `b` is positive. */
static int64_t divide_bounds(int64_t a, int64_t b) {
    return is_infinite(a) ? a : floor_quotient(a, b);
}

static interval over_corners(int64_t (*op)(int64_t, int64_t), interval x, interval y) {
    int64_t a = op(x.low, y.low);
    int64_t b = op(x.low, y.high);
    int64_t c = op(x.high, y.low);
    int64_t d = op(x.high, y.high);
    return between(smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d)));
}

interval interval_multiply(interval x, interval y) {
    return over_corners(multiply_bounds, x, y);
}

static interval interval_apply(size_op op, interval x, interval y) {
    /* Dividing by zero has no value, so a divisor that is never negative counts as positive. */
    bool positive = y.low >= 0 && y.high > 0;
    switch (op) {
    case SIZE_ADD: return interval_add(x, y);
    case SIZE_SUB: return interval_add(x, interval_multiply(y, interval_of(-1)));
    case SIZE_MUL: return interval_multiply(x, y);
    case SIZE_DIV:
        y.low = larger(y.low, 1);
        return positive ? over_corners(divide_bounds, x, y) : UNBOUNDED;
    case SIZE_MOD:
        if (!positive)
            return UNBOUNDED;
        return (interval){0, smaller(add_bounds(y.high, -1), x.low >= 0 ? x.high : INT64_MAX)};
    case SIZE_MIN: return (interval){smaller(x.low, y.low), smaller(x.high, y.high)};
    case SIZE_LARGER: return (interval){larger(x.low, y.low), larger(x.high, y.high)};
    case SIZE_SYMBOL: return UNBOUNDED;
    default: return (interval){0, 1};
    }
}

static interval polynomial_range(sizes *s, const polynomial *p) {
    if (p->lost)
        return UNBOUNDED;
    interval range = {0, 0};
    for (int i = 0; i < p->count; i++) {
        interval factor = interval_of(p->terms[i].coefficient);
        range = interval_add(range, interval_multiply(factor, size_range(s, p->terms[i].monomial)));
    }
    if (p->count > 1 && s->guard_count > 0) {
        int64_t scale = 1;
        dim core = polynomial_core(s, p, &scale);
        if (!dim_is_number(core))
            range = interval_intersect(
                range, interval_multiply(interval_of(scale), expression_at(s, core)->known));
    }
    return interval_add(range, interval_of(p->constant));
}

interval size_range(sizes *s, dim d) {
    if (dim_is_number(d))
        return interval_of(d);
    expression *e = expression_at(s, d);
    if (e->range_epoch == s->epoch)
        return e->range;

    interval range;
    if (expression_is(s, d, SIZE_ADD) || expression_is(s, d, SIZE_SUB)) {
        polynomial p = polynomial_of(s, d);
        range = polynomial_range(s, &p);
    } else {
        size_op op = e->op;
        dim b = e->b;
        interval left = size_range(s, e->a);
        range = interval_apply(op, left, size_range(s, b));
    }
    e = expression_at(s, d);
    range = interval_intersect(range, e->known);
    /* Guards that contradict each other let no run through, so any answer will do. */
    if (range.low > range.high || sizes_failed(s))
        return e->known;
    e->range = range;
    e->range_epoch = s->epoch;
    return range;
}

void size_bounds(sizes *s, dim d, int64_t *least, int64_t *most) {
    interval range = size_range(s, d);
    *least = range.low;
    *most = range.high;
}

dim size_settle(sizes *s, dim d) {
    interval range = size_range(s, d);
    return range.low == range.high && dim_is_number(range.low) ? range.low : d;
}

/* Writes each atom as its lower bound plus a part that is never negative. If no coefficient is then
 * negative, neither is the sum: s0*s1 - s0 becomes (1 + a)(1 + b) - (1 + a) = ab + b. */
static bool holds_after_shifting(sizes *s, const polynomial *p) {
    polynomial shifted = {.constant = p->constant};
    for (int i = 0; i < p->count; i++) {
        dim factors[DEGREE_MAX];
        int degree = monomial_factors(s, p->terms[i].monomial, factors);
        polynomial product = {.constant = p->terms[i].coefficient};
        for (int j = 0; j < degree; j++) {
            polynomial factor = polynomial_of(s, factors[j]);
            polynomial_add_term(s, &factor, size_range(s, factors[j]).low, 1);
            if (factor.lost)
                return false;
            product = polynomial_product(s, &product, polynomial_pack(s, &factor));
        }
        if (product.lost)
            return false;
        polynomial_add(s, &shifted, (term){1, 1}, polynomial_pack(s, &product));
    }
    for (int i = 0; i < shifted.count; i++) {
        if (shifted.terms[i].coefficient < 0)
            return false;
    }
    return !shifted.lost && shifted.constant >= 0;
}

static bool prove(sizes *s, const polynomial *p, int depth);

static bool prove_with(sizes *s, const polynomial *p, int index, dim d, int64_t shift, int depth) {
    polynomial replaced = polynomial_replace(s, p, index, d);
    polynomial_add(s, &replaced, (term){p->terms[index].coefficient, 1}, shift);
    return prove(s, &replaced, depth - 1);
}

/* m * (x // m) lies in [x - (m - 1), x], and an integer p >= 0 exactly when m * p + m - 1 >= 0. */
static bool prove_through_quotient(sizes *s, const polynomial *p, int index, dim x, int64_t m,
                                   int depth) {
    term t = p->terms[index];
    polynomial rest = polynomial_replace(s, p, index, 0);
    polynomial scaled = polynomial_scaled(s, &rest, m, m - 1);
    polynomial_add(s, &scaled, (term){t.coefficient, 1}, x);
    if (t.coefficient > 0)
        polynomial_add(s, &scaled, (term){-t.coefficient, 1}, m - 1);
    return prove(s, &scaled, depth - 1);
}

/* A minimum that is added, or a maximum that is subtracted: a proof must hold for both operands. */
static bool splits_into_cases(const sizes *s, term t) {
    return expression_at(s, t.monomial)->op == (t.coefficient > 0 ? SIZE_MIN : SIZE_LARGER);
}

/* Replaces one term's atom by what bounds it. False in `tried` if it is of no kind that has any. */
static bool prove_through(sizes *s, const polynomial *p, int index, int depth, bool *tried) {
    expression e = *expression_at(s, p->terms[index].monomial);
    bool added = p->terms[index].coefficient > 0;
    *tried = true;
    if (e.op == SIZE_MIN || e.op == SIZE_LARGER) {
        bool first = prove_with(s, p, index, e.a, 0, depth);
        bool needs_both = splits_into_cases(s, p->terms[index]);
        return first == needs_both ? prove_with(s, p, index, e.b, 0, depth) : first;
    }
    if (e.op == SIZE_DIV && e.b > 0)
        return prove_through_quotient(s, p, index, e.a, e.b, depth);
    if ((e.op == SIZE_DIV || e.op == SIZE_MOD) && !added && size_range(s, e.b).low > 0)
        return (size_range(s, e.a).low >= 0 && prove_with(s, p, index, e.a, 0, depth)) ||
               (e.op == SIZE_MOD && prove_with(s, p, index, e.b, -1, depth));
    *tried = false;
    return false;
}

/* The order in which terms are looked into. Cases lose nothing, and a quotient may hide more of
 * them, so the choice of one operand for all cases comes last. */
static int urgency(const sizes *s, term t) {
    if (splits_into_cases(s, t))
        return 2;
    return expression_at(s, t.monomial)->op == SIZE_DIV;
}

static bool prove(sizes *s, const polynomial *p, int depth) {
    if (p->lost || sizes_failed(s))
        return false;
    interval range = polynomial_range(s, p);
    if (range.low >= 0 || range.high < 0 || p->count < 2)
        return range.low >= 0;
    bool linear = expression_at(s, p->terms[0].monomial)->degree == 1;
    if (!linear && holds_after_shifting(s, p))
        return true;
    for (int level = 2; level >= 0 && depth > 0; level--) {
        for (int i = 0; i < p->count; i++) {
            bool tried = false;
            bool proved = urgency(s, p->terms[i]) == level && prove_through(s, p, i, depth, &tried);
            if (tried)
                return proved;
        }
    }
    return false;
}

bool polynomial_never_negative(sizes *s, const polynomial *p) {
    return prove(s, p, PROOF_DEPTH);
}
