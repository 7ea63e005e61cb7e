/* Quotients and remainders of sizes, in their simplest form. */
#include "ir/size/polynomial.h"

/* Long division ends by itself, but may take as many steps as a coefficient is large. */
enum { DIVISION_STEPS_MAX = 4 * TERMS_MAX };

static dim add(sizes *s, dim a, dim b) {
    return size_combine(s, SIZE_ADD, a, b);
}

static dim multiply(sizes *s, dim a, dim b) {
    return size_combine(s, SIZE_MUL, a, b);
}

/* (x // k + rest) // m is (x + k * rest) // (k * m), which keeps a chain of strides flat. */
static bool merge_quotients(sizes *s, const polynomial *p, int64_t m, dim *result) {
    for (int i = 0; i < p->count; i++) {
        if (p->terms[i].coefficient != 1 || !expression_is(s, p->terms[i].monomial, SIZE_DIV))
            continue;
        dim x = expression_at(s, p->terms[i].monomial)->a;
        dim k = expression_at(s, p->terms[i].monomial)->b;
        int64_t divisor = 0;
        if (k <= 0 || !size_fold(SIZE_MUL, k, m, &divisor))
            continue;
        polynomial rest = polynomial_replace(s, p, i, 0);
        polynomial merged = polynomial_scaled(s, &rest, k, 0);
        polynomial_add(s, &merged, (term){1, 1}, x);
        if (!merged.lost) {
            *result = size_divide(s, polynomial_pack(s, &merged), divisor);
            return true;
        }
    }
    return false;
}

static dim divide_by_number(sizes *s, const polynomial *p, int64_t m) {
    polynomial whole = {.constant = floor_quotient(p->constant, m)};
    polynomial rest = {.constant = floor_remainder(p->constant, m)};
    for (int i = 0; i < p->count; i++) {
        term t = p->terms[i];
        if (t.coefficient % m == 0)
            polynomial_add_term(s, &whole, t.coefficient / m, t.monomial);
        else
            polynomial_add_term(s, &rest, t.coefficient, t.monomial);
    }
    dim fraction = 0;
    if (rest.count > 0) {
        int64_t common = polynomial_content(&rest, m);
        polynomial_divide(s, &rest, (term){common, 1});
        m /= common;
        if (!merge_quotients(s, &rest, m, &fraction))
            fraction = size_settle(s, expression_intern(s, SIZE_DIV, polynomial_pack(s, &rest), m));
    }
    return add(s, polynomial_pack(s, &whole), fraction);
}

/* Modulo m, c * (x % k) is c * x if m divides c * k. */
static bool unwrap_remainder(sizes *s, polynomial *p, int64_t m) {
    for (int i = 0; i < p->count; i++) {
        if (!expression_is(s, p->terms[i].monomial, SIZE_MOD))
            continue;
        expression e = *expression_at(s, p->terms[i].monomial);
        int64_t period = 0;
        if (e.b <= 0 || !size_fold(SIZE_MUL, p->terms[i].coefficient, e.b, &period) ||
            period % m != 0)
            continue;
        polynomial unwrapped = polynomial_replace(s, p, i, e.a);
        if (!unwrapped.lost) {
            *p = unwrapped;
            return true;
        }
    }
    return false;
}

/* a % m needs no remainder if the range of `a` lies between two multiples of m. */
static bool within_one_period(sizes *s, dim a, int64_t m, dim *result) {
    interval range = size_range(s, a);
    if (range.low <= DIM_LOWEST || range.high >= -DIM_LOWEST ||
        floor_quotient(range.low, m) != floor_quotient(range.high, m))
        return false;
    *result = add(s, a, floor_remainder(range.low, m) - range.low);
    return true;
}

static dim modulo_number(sizes *s, dim a, polynomial *p, int64_t m) {
    dim result = 0;
    if (within_one_period(s, a, m, &result))
        return result;
    while (unwrap_remainder(s, p, m))
        continue;
    polynomial rest = {.constant = floor_remainder(p->constant, m)};
    for (int i = 0; i < p->count; i++)
        polynomial_add_term(s, &rest, p->terms[i].coefficient % m, p->terms[i].monomial);
    if (rest.count == 0)
        return rest.constant;

    /* (g * x + c) % (g * k) is g * ((x + c // g) % k) + c % g. */
    int64_t common = polynomial_content(&rest, m);
    int64_t left_over = rest.constant % common;
    polynomial_divide(s, &rest, (term){common, 1});
    dim reduced = polynomial_pack(s, &rest);
    if (!within_one_period(s, reduced, m / common, &result))
        result = size_settle(s, expression_intern(s, SIZE_MOD, reduced, m / common));
    return common == 1 ? result : add(s, multiply(s, result, common), left_over);
}

/* Leaves in `rest` the terms that the divisor's leading term does not divide. */
static polynomial long_division(sizes *s, polynomial *rest, dim divisor, term leading) {
    polynomial quotient = {0};
    int steps = 0;
    for (int i = 0; i < rest->count && steps < DIVISION_STEPS_MAX;) {
        term t = rest->terms[i];
        dim monomial = monomial_divide(s, t.monomial, leading.monomial);
        if (monomial == 0 || t.coefficient % leading.coefficient != 0) {
            i++;
            continue;
        }
        int64_t coefficient = t.coefficient / leading.coefficient;
        polynomial_add_term(s, &quotient, coefficient, monomial);
        polynomial_add(s, rest, (term){-coefficient, monomial}, divisor);
        steps++;
    }
    quotient.lost = quotient.lost || rest->lost;
    return quotient;
}

static bool is_proper_remainder(sizes *s, dim rest, dim divisor) {
    return size_compare(s, SIZE_LE, 0, rest) == 1 && size_compare(s, SIZE_LT, rest, divisor) == 1;
}

/* What divides every term of both, and is known to be positive. */
static term common_factor(sizes *s, const polynomial *p, const polynomial *q) {
    int64_t content = polynomial_content(p, polynomial_content(q, q->constant));
    polynomial constant = {.count = p->constant != 0, .terms = {{p->constant, 1}}};
    term common = {polynomial_content(&constant, content), 1};
    if (p->constant == 0 && q->constant == 0) {
        common.monomial = polynomial_positive_factor(s, q, q->terms[0].monomial);
        common.monomial = polynomial_positive_factor(s, p, common.monomial);
    }
    return common;
}

/* `op` is SIZE_DIV or SIZE_MOD. Nothing is cancelled from a divisor that may be zero. */
static dim divide_by_expression(sizes *s, size_op op, dim a, dim b) {
    polynomial p = polynomial_of(s, a);
    polynomial q = polynomial_of(s, b);
    if (p.lost || q.lost || q.count == 0 || size_compare(s, SIZE_LT, 0, b) != 1)
        return size_settle(s, expression_intern(s, op, a, b));

    polynomial rest = p;
    polynomial quotient = long_division(s, &rest, b, q.terms[0]);
    if (!quotient.lost) {
        dim remainder = polynomial_pack(s, &rest);
        if (is_proper_remainder(s, remainder, b))
            return polynomial_finish(s, op == SIZE_DIV ? &quotient : &rest);
        if (remainder != a && q.count == 1 && q.constant == 0) {
            dim part = size_combine(s, op, remainder, b);
            return op == SIZE_DIV ? add(s, polynomial_pack(s, &quotient), part) : part;
        }
    }

    term common = common_factor(s, &p, &q);
    if (sizes_failed(s) || (common.coefficient == 1 && common.monomial == 1))
        return size_settle(s, expression_intern(s, op, a, b));
    polynomial_divide(s, &p, common);
    polynomial_divide(s, &q, common);
    dim reduced = size_combine(s, op, polynomial_pack(s, &p), polynomial_pack(s, &q));
    if (op == SIZE_DIV)
        return reduced;
    return multiply(s, reduced, multiply(s, common.coefficient, common.monomial));
}

static dim divide(sizes *s, size_op op, dim a, dim b) {
    if (b == 0)
        return sizes_fail(s, RUSH_ARITHMETIC_ERROR, "a size is divided by zero");
    if (!dim_is_number(b))
        return divide_by_expression(s, op, a, b);
    if (b < 0) {
        dim mirrored = divide(s, op, multiply(s, a, -1), -b);
        return op == SIZE_DIV ? mirrored : multiply(s, mirrored, -1);
    }
    polynomial p = polynomial_of(s, a);
    if (p.lost || b > -DIM_LOWEST)
        return size_settle(s, expression_intern(s, op, a, b));
    return op == SIZE_DIV ? divide_by_number(s, &p, b) : modulo_number(s, a, &p, b);
}

dim size_divide(sizes *s, dim a, dim b) {
    return divide(s, SIZE_DIV, a, b);
}

dim size_modulo(sizes *s, dim a, dim b) {
    return divide(s, SIZE_MOD, a, b);
}
