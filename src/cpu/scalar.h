/* Each elementwise operator on one double or one 64-bit integer. Comparisons give 0 or 1. */
#ifndef RUSH_CPU_SCALAR_H
#define RUSH_CPU_SCALAR_H

#include "cpu/element.h"
#include "cpu/gamma.h"
#include "ir/ops.h"

static inline double real_mod(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Flooring a / b would be wrong where the quotient rounds up to an integer. */
static inline double real_floor_div(double a, double b) {
    if (b == 0)
        return a / b;
    double rest = fmod(a, b);
    double quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0)
        return copysign(0.0, a / b);
    double whole = floor(quotient);
    return quotient - whole > 0.5 ? whole + 1 : whole;
}

/* The derivative of x * sigmoid(u), where u's own derivative is `rate`. */
static inline double real_gated_slope(double x, double u, double rate) {
    double gate = 1 / (1 + exp(-u));
    return gate * (1 + x * rate / (1 + exp(u)));
}

static inline double real_gelu_slope(double x) {
    return 0.5 * (erfc(-x * M_SQRT1_2) + x * M_SQRT1_2 * M_2_SQRTPI * exp(-0.5 * x * x));
}

static inline double real_gelu_tanh_slope(double x) {
    const double linear = M_SQRT2 * M_2_SQRTPI;
    const double square = 0.044715 * x * x;
    return real_gated_slope(x, linear * x * (1 + square), linear * (1 + 3 * square));
}

ALWAYS_INLINE double real_apply(opcode op, double a, double b) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return fabs(a);
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_TRUNC: return trunc(a);
    case OP_ROUND: return rint(a);
    case OP_SQRT: return sqrt(a);
    case OP_EXP: return exp(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_SIGMOID: return 1 / (1 + exp(-a));
    case OP_SILU: return a / (1 + exp(-a));
    case OP_GELU: return 0.5 * a * erfc(-a * M_SQRT1_2);
    case OP_GELU_TANH: return a / (1 + exp(-M_SQRT2 * M_2_SQRTPI * (a + 0.044715 * a * a * a)));
    case OP_SILU_SLOPE: return real_gated_slope(a, a, 1);
    case OP_GELU_SLOPE: return real_gelu_slope(a);
    case OP_GELU_TANH_SLOPE: return real_gelu_tanh_slope(a);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_FLOOR_DIV: return real_floor_div(a, b);
    case OP_REM: return fmod(a, b);
    case OP_MOD: return real_mod(a, b);
    case OP_POW: return pow(a, b);
    case OP_ATAN2: return atan2(a, b);
    case OP_LOG_GAMMA: return real_log_gamma(a, b);
    case OP_COPYSIGN: return copysign(a, b);
    case OP_TANH_GRAD: return a * ((1 - b) * (1 + b));
    case OP_MIN: return b < a || isnan(b) ? b : a;
    case OP_MAX: return b > a || isnan(b) ? b : a;
    case OP_EQ: return a == b;
    case OP_NE: return a != b;
    case OP_LT: return a < b;
    case OP_LE: return a <= b;
    default: return a;
    }
}

static inline int64_t integer_pow(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64_t power = 1;
    uint64_t square = (uint64_t)base;
    for (uint64_t bits = (uint64_t)exponent; bits != 0; bits >>= 1) {
        if (bits & 1)
            power *= square;
        square *= square;
    }
    return (int64_t)power;
}

/* `b` is not 0. */
static inline int64_t integer_divide(opcode op, int64_t a, int64_t b) {
    /* The processor traps on the least integer over -1. */
    int64_t quotient = b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
    int64_t rest = b == -1 ? 0 : a % b;
    bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    switch (op) {
    case OP_DIV: return quotient;
    case OP_FLOOR_DIV: return quotient - rounded_up;
    case OP_REM: return rest;
    default: return rounded_up ? rest + b : rest;
    }
}

/* Wraps. A divisor is not 0. */
ALWAYS_INLINE int64_t integer_apply(opcode op, int64_t a, int64_t b) {
    switch (op) {
    case OP_NEG: return (int64_t)(0 - (uint64_t)a);
    case OP_ABS: return a < 0 ? (int64_t)(0 - (uint64_t)a) : a;
    case OP_NOT: return ~a;
    case OP_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case OP_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case OP_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case OP_DIV:
    case OP_FLOOR_DIV:
    case OP_REM:
    case OP_MOD: return integer_divide(op, a, b);
    case OP_POW: return integer_pow(a, b);
    case OP_MIN: return smaller_of(a, b);
    case OP_MAX: return larger_of(a, b);
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_SHIFT_LEFT: return (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0;
    case OP_SHIFT_RIGHT: return a >> ((uint64_t)b < 64 ? b : 63);
    case OP_EQ: return a == b;
    case OP_NE: return a != b;
    case OP_LT: return a < b;
    case OP_LE: return a <= b;
    default: return a;
    }
}

/* to[i] = op(to[i], from[j]), in a compute dtype. */
ALWAYS_INLINE void combine_element(opcode op, dtype t, void *to, int64_t i, const void *from,
                                   int64_t j) {
    if (t == RUSH_I64)
        store_integer(to, t, i,
                      integer_apply(op, load_integer(to, t, i), load_integer(from, t, j)));
    else
        store_real(to, t, i, real_apply(op, load_real(to, t, i), load_real(from, t, j)));
}

#endif
