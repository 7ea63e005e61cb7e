/* Arithmetic on polynomials, and their one packed form. */
#include "ir/size/polynomial.h"

#include <string.h>

int monomial_factors(const sizes *s, dim monomial, dim factors[DEGREE_MAX]) {
    if (dim_is_number(monomial))
        return 0;
    int degree = expression_at(s, monomial)->degree;
    for (int i = degree - 1; i > 0; i--) {
        factors[i] = expression_at(s, monomial)->b;
        monomial = expression_at(s, monomial)->a;
    }
    factors[0] = monomial;
    return degree;
}

/* `atom` must not come before any factor of `monomial`. */
static dim monomial_append(sizes *s, dim monomial, dim atom) {
    return monomial == 1 ? atom : expression_intern(s, SIZE_MUL, monomial, atom);
}

/* 0 if the degree would be too high. */
static dim monomial_multiply(sizes *s, dim x, dim y) {
    if (x == 1 || y == 1)
        return x == 1 ? y : x;
    dim left[DEGREE_MAX];
    dim right[DEGREE_MAX];
    int left_count = monomial_factors(s, x, left);
    int right_count = monomial_factors(s, y, right);
    if (left_count == 0 || right_count == 0 || left_count + right_count > DEGREE_MAX)
        return 0;
    dim product = 1;
    for (int i = 0, j = 0; i < left_count || j < right_count;) {
        bool from_left =
            j == right_count || (i < left_count && expression_compare(s, left[i], right[j]) <= 0);
        product = monomial_append(s, product, from_left ? left[i++] : right[j++]);
    }
    return product;
}

dim monomial_divide(sizes *s, dim monomial, dim divisor) {
    dim factors[DEGREE_MAX];
    dim removed[DEGREE_MAX];
    int count = monomial_factors(s, monomial, factors);
    int removed_count = monomial_factors(s, divisor, removed);
    int matched = 0;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (matched < removed_count && factors[i] == removed[matched])
            matched++;
        else
            factors[kept++] = factors[i];
    }
    if (matched < removed_count)
        return 0;
    dim quotient = 1;
    for (int i = 0; i < kept; i++)
        quotient = monomial_append(s, quotient, factors[i]);
    return quotient;
}

/* A coefficient and its negation must both be numbers, since either may be packed as a dim. */
static int64_t checked(polynomial *p, size_op op, int64_t a, int64_t b) {
    int64_t result = 0;
    if (size_fold(op, a, b, &result) && result >= DIM_LOWEST && result <= -DIM_LOWEST)
        return result;
    p->lost = true;
    return 0;
}

void polynomial_add_term(sizes *s, polynomial *p, int64_t coefficient, dim monomial) {
    coefficient = checked(p, SIZE_ADD, coefficient, 0);
    if (coefficient == 0)
        return;
    if (dim_is_number(monomial)) {
        p->lost = p->lost || monomial != 1;
        p->constant = checked(p, SIZE_ADD, p->constant, coefficient);
        return;
    }
    int at = 0;
    while (at < p->count && expression_compare(s, p->terms[at].monomial, monomial) < 0)
        at++;
    term *place = &p->terms[at];
    if (at < p->count && place->monomial == monomial) {
        place->coefficient = checked(p, SIZE_ADD, place->coefficient, coefficient);
        if (place->coefficient == 0)
            memmove(place, place + 1, (size_t)(--p->count - at) * sizeof *place);
    } else if (p->count == TERMS_MAX) {
        p->lost = true;
    } else {
        memmove(place + 1, place, (size_t)(p->count++ - at) * sizeof *place);
        *place = (term){coefficient, monomial};
    }
}

void polynomial_add(sizes *s, polynomial *p, term factor, dim d) {
    while (expression_is(s, d, SIZE_ADD) || expression_is(s, d, SIZE_SUB)) {
        const expression *e = expression_at(s, d);
        int64_t signed_factor =
            checked(p, SIZE_MUL, factor.coefficient, e->op == SIZE_ADD ? 1 : -1);
        d = e->a;
        polynomial_add(s, p, (term){signed_factor, factor.monomial}, e->b);
    }
    term t = {1, d};
    if (dim_is_number(d))
        t = (term){d, 1};
    else if (expression_is(s, d, SIZE_MUL) && dim_is_number(expression_at(s, d)->a))
        t = (term){expression_at(s, d)->a, expression_at(s, d)->b};
    polynomial_add_term(s, p, checked(p, SIZE_MUL, factor.coefficient, t.coefficient),
                        monomial_multiply(s, factor.monomial, t.monomial));
}

polynomial polynomial_of(sizes *s, dim d) {
    polynomial p = {0};
    polynomial_add(s, &p, (term){1, 1}, d);
    return p;
}

polynomial polynomial_difference(sizes *s, dim a, dim b) {
    polynomial p = polynomial_of(s, a);
    polynomial_add(s, &p, (term){-1, 1}, b);
    return p;
}

static dim pack_term(sizes *s, int64_t coefficient, dim monomial) {
    if (monomial == 1)
        return coefficient;
    return coefficient == 1 ? monomial : expression_intern(s, SIZE_MUL, coefficient, monomial);
}

/* Positive terms come first, so that a sum reads as it would be written. */
dim polynomial_pack(sizes *s, const polynomial *p) {
    dim sum = 0;
    for (int sign = 1; sign >= -1; sign -= 2) {
        for (int i = 0; i <= p->count; i++) {
            term t = i < p->count ? p->terms[i] : (term){p->constant, 1};
            if (t.coefficient * sign <= 0)
                continue;
            if (sum == 0)
                sum = pack_term(s, t.coefficient, t.monomial);
            else
                sum = expression_intern(s, sign > 0 ? SIZE_ADD : SIZE_SUB, sum,
                                        pack_term(s, t.coefficient * sign, t.monomial));
        }
    }
    return sum;
}

polynomial polynomial_scaled(sizes *s, const polynomial *p, int64_t factor, int64_t constant) {
    polynomial result = {.lost = p->lost};
    for (int i = 0; i < p->count; i++)
        polynomial_add_term(s, &result, checked(&result, SIZE_MUL, p->terms[i].coefficient, factor),
                            p->terms[i].monomial);
    polynomial_add_term(s, &result, checked(&result, SIZE_MUL, p->constant, factor), 1);
    polynomial_add_term(s, &result, constant, 1);
    return result;
}

polynomial polynomial_product(sizes *s, const polynomial *p, dim d) {
    polynomial result = {.lost = p->lost};
    for (int i = 0; i < p->count && !result.lost; i++)
        polynomial_add(s, &result, p->terms[i], d);
    polynomial_add(s, &result, (term){p->constant, 1}, d);
    return result;
}

polynomial polynomial_replace(sizes *s, const polynomial *p, int index, dim d) {
    term t = p->terms[index];
    polynomial result = *p;
    polynomial_add_term(s, &result, -t.coefficient, t.monomial);
    polynomial_add(s, &result, (term){t.coefficient, 1}, d);
    return result;
}

static bool expand_factor(sizes *s, polynomial *p, int index, dim atom, bool only_exact) {
    if (!expression_is(s, atom, SIZE_DIV))
        return false;
    term t = p->terms[index];
    dim numerator = expression_at(s, atom)->a;
    dim divisor = expression_at(s, atom)->b;
    if (divisor <= 0 || t.coefficient % divisor != 0)
        return false;
    dim remainder = size_modulo(s, numerator, divisor);
    if (only_exact && !dim_is_number(remainder))
        return false;

    term rest = {t.coefficient / divisor, monomial_divide(s, t.monomial, atom)};
    polynomial result = polynomial_replace(s, p, index, 0);
    polynomial_add(s, &result, rest, numerator);
    polynomial_add(s, &result, (term){-rest.coefficient, rest.monomial}, remainder);
    if (result.lost || sizes_failed(s))
        return false;
    *p = result;
    return true;
}

bool polynomial_expand_quotient(sizes *s, polynomial *p, bool only_exact) {
    for (int i = 0; i < p->count; i++) {
        dim factors[DEGREE_MAX];
        int degree = monomial_factors(s, p->terms[i].monomial, factors);
        for (int j = 0; j < degree; j++) {
            if (expand_factor(s, p, i, factors[j], only_exact))
                return true;
        }
    }
    return false;
}

dim polynomial_finish(sizes *s, const polynomial *p) {
    polynomial result = *p;
    while (polynomial_expand_quotient(s, &result, true))
        continue;
    return size_settle(s, polynomial_pack(s, &result));
}

int64_t polynomial_content(const polynomial *p, int64_t start) {
    int64_t content = start;
    for (int i = 0; i < p->count; i++) {
        for (int64_t other = p->terms[i].coefficient; other != 0;) {
            int64_t rest = content % other;
            content = other;
            other = rest;
        }
    }
    return content < 0 ? -content : content;
}

void polynomial_divide(sizes *s, polynomial *p, term divisor) {
    if (divisor.coefficient == 1 && divisor.monomial == 1)
        return;
    polynomial result = {.lost = p->lost};
    result.constant = floor_quotient(p->constant, divisor.coefficient);
    for (int i = 0; i < p->count; i++)
        polynomial_add_term(s, &result, p->terms[i].coefficient / divisor.coefficient,
                            monomial_divide(s, p->terms[i].monomial, divisor.monomial));
    *p = result;
}

dim polynomial_positive_factor(sizes *s, const polynomial *p, dim start) {
    dim factors[DEGREE_MAX];
    int degree = monomial_factors(s, start, factors);
    dim common = 1;
    for (int j = 0; j < degree; j++) {
        if (size_range(s, factors[j]).low <= 0)
            continue;
        dim larger = monomial_append(s, common, factors[j]);
        int divided = 0;
        while (divided < p->count && monomial_divide(s, p->terms[divided].monomial, larger) != 0)
            divided++;
        if (divided == p->count)
            common = larger;
    }
    return common;
}

dim polynomial_core(sizes *s, const polynomial *p, int64_t *scale) {
    int64_t content = polynomial_content(p, 0);
    *scale = (content > 1 ? content : 1) * (p->terms[0].coefficient < 0 ? -1 : 1);
    polynomial core = *p;
    core.constant = 0;
    for (int i = 0; i < core.count; i++)
        core.terms[i].coefficient /= *scale;
    return polynomial_pack(s, &core);
}
