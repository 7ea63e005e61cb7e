/* Polynomials with integer coefficients: the working form of a size. */
#ifndef RUSH_IR_SIZE_POLYNOMIAL_H
#define RUSH_IR_SIZE_POLYNOMIAL_H

#include "ir/size/table.h"

enum { TERMS_MAX = 32, DEGREE_MAX = 16 };

/* A monomial is an atom, an interned product of atoms, or the number 1. */
typedef struct term {
    int64_t coefficient;
    dim monomial;
} term;

/* The terms are in expression_compare's order, and none is zero or constant. A polynomial that
 * overflows or outgrows the limits is `lost`, as is any made from it, so a caller checks once. */
typedef struct polynomial {
    int count;
    bool lost;
    int64_t constant;
    term terms[TERMS_MAX];
} polynomial;

/* Lists the atoms in order, with repeats, and returns how many there are. */
int monomial_factors(const sizes *s, dim monomial, dim factors[DEGREE_MAX]);

/* 0 if `divisor` does not divide it. */
dim monomial_divide(sizes *s, dim monomial, dim divisor);

polynomial polynomial_of(sizes *s, dim d);
polynomial polynomial_difference(sizes *s, dim a, dim b);

/* The one dim that stands for `p`, which must not be lost. */
dim polynomial_pack(sizes *s, const polynomial *p);

/* p += coefficient * monomial */
void polynomial_add_term(sizes *s, polynomial *p, int64_t coefficient, dim monomial);

/* p += factor * d */
void polynomial_add(sizes *s, polynomial *p, term factor, dim d);

/* factor * p + constant */
polynomial polynomial_scaled(sizes *s, const polynomial *p, int64_t factor, int64_t constant);

polynomial polynomial_product(sizes *s, const polynomial *p, dim d);

/* `p` with `d` in place of the monomial of one term. */
polynomial polynomial_replace(sizes *s, const polynomial *p, int index, dim d);

/* `p` with the term c * (x // m) * rest written as (c / m) * (x - x % m) * rest, for a number m
 * that divides c. False if there is no such term, or none for which x % m is a number if
 * `only_exact`. */
bool polynomial_expand_quotient(sizes *s, polynomial *p, bool only_exact);

/* The greatest common divisor of `start` and the coefficients, the constant aside. */
int64_t polynomial_content(const polynomial *p, int64_t start);

/* Divides by a positive `divisor` of every term, rounding the constant down. */
void polynomial_divide(sizes *s, polynomial *p, term divisor);

/* The greatest product of atoms known to be positive that divides `start` and every term. */
dim polynomial_positive_factor(sizes *s, const polynomial *p, dim start);

/* Writes a polynomial that has terms as scale * core + constant. Multiples and shifts of one sum
 * share a core, so that is where facts are kept. */
dim polynomial_core(sizes *s, const polynomial *p, int64_t *scale);

/* Whether the ranges and the guards prove that p >= 0. */
bool polynomial_never_negative(sizes *s, const polynomial *p);

/* Packs `p` after undoing exact divisions, and settles it. */
dim polynomial_finish(sizes *s, const polynomial *p);

#endif
