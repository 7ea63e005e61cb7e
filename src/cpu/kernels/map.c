/* Elementwise operators on tiles of floats. */
#include "cpu/kernels/install.h"
#include "cpu/kernels/vec_math.h"

ALWAYS_INLINE vec truth(vec_mask mask, float yes) {
    return vec_select(mask, vec_broadcast(yes), vec_broadcast(1.0F - yes));
}

/* Squares and cubes are products, as in PyTorch. */
static vec vec_pow(vec base, vec exponent) {
    if (!mask_any(vec_less(vec_zero(), vec_abs(exponent - 2.0F))) &&
        !mask_any(vec_is_nan(exponent)))
        return base * base;
    if (!mask_any(vec_less(vec_zero(), vec_abs(exponent - 3.0F))) &&
        !mask_any(vec_is_nan(exponent)))
        return base * base * base;
    for (int lane = 0; lane < VEC_LANES; lane++)
        base[lane] = powf(base[lane], exponent[lane]);
    return base;
}

ALWAYS_INLINE vec apply(opcode op, vec a, vec b, vec c) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return vec_abs(a);
    case OP_FLOOR: return vec_floor(a);
    case OP_CEIL: return vec_ceil(a);
    case OP_TRUNC: return vec_trunc(a);
    case OP_ROUND: return vec_round(a);
    case OP_SQRT: return vec_sqrt(a);
    case OP_EXP: return vec_exp(a);
    case OP_EXPM1: return vec_expm1(a);
    case OP_LOG: return vec_log(a);
    case OP_LOG1P: return vec_log1p(a);
    case OP_SIN: return vec_sin(a);
    case OP_COS: return vec_cos(a);
    case OP_TANH: return vec_tanh(a);
    case OP_ERF: return vec_erf(a);
    case OP_SIGMOID: return vec_sigmoid(a);
    case OP_SILU: return vec_silu(a);
    case OP_GELU: return vec_gelu(a);
    case OP_GELU_TANH: return vec_gelu_tanh(a);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_POW: return vec_pow(a, b);
    case OP_MIN: return vec_min(a, b);
    case OP_MAX: return vec_max(a, b);
    case OP_EQ: return truth(vec_equal(a, b), 1.0F);
    case OP_NE: return truth(vec_equal(a, b), 0.0F);
    case OP_LT: return truth(vec_less(a, b), 1.0F);
    case OP_LE: return truth(vec_less_equal(a, b), 1.0F);
    default: return vec_select(vec_equal(a, vec_zero()), c, b);
    }
}

ALWAYS_INLINE const float *row_of(const tile *t, int64_t row) {
    return (const float *)t->data + row * t->stride;
}

/* Bit i of `moving` is set if input i has step 1. Loads of unused inputs compile to nothing. */
ALWAYS_INLINE bool map_rows(const tile_job *job, opcode op, unsigned moving) {
    int64_t columns = job->columns;
    for (int64_t row = 0; row < job->rows; row++) {
        float *out = (float *)job->out.data + row * job->out.stride;
        const float *in[TILE_INPUTS];
        vec fixed[TILE_INPUTS];
        vec x[TILE_INPUTS];
        UNROLL
        for (int i = 0; i < TILE_INPUTS; i++) {
            in[i] = row_of(&job->in[i], row);
            fixed[i] = vec_broadcast(*in[i]);
        }
        int64_t at = 0;
        UNROLL_TWICE
        for (; at + VEC_LANES <= columns; at += VEC_LANES) {
            UNROLL
            for (int i = 0; i < TILE_INPUTS; i++)
                x[i] = moving >> i & 1U ? vec_load(in[i] + at) : fixed[i];
            vec_store(out + at, apply(op, x[0], x[1], x[2]));
        }
        if (at < columns) {
            UNROLL
            for (int i = 0; i < TILE_INPUTS; i++)
                x[i] = moving >> i & 1U ? vec_load_partial(in[i] + at, columns - at) : fixed[i];
            vec_store_partial(out + at, apply(op, x[0], x[1], x[2]), columns - at);
        }
    }
    return true;
}

ALWAYS_INLINE bool map_unary(const tile_job *job, opcode op) {
    return map_rows(job, op, 1);
}

ALWAYS_INLINE bool map_binary(const tile_job *job, opcode op) {
    if (job->in[1].step == 0)
        return map_rows(job, op, 1);
    return job->in[0].step == 0 ? map_rows(job, op, 2) : map_rows(job, op, 3);
}

static bool map_where(const tile_job *job) {
    int64_t moving = job->in[0].step | job->in[1].step << 1 | job->in[2].step << 2;
    return map_rows(job, OP_WHERE, (unsigned)moving);
}

static bool map(const tile_job *job) {
    switch (job->op) {
    case OP_NEG: return map_unary(job, OP_NEG);
    case OP_ABS: return map_unary(job, OP_ABS);
    case OP_FLOOR: return map_unary(job, OP_FLOOR);
    case OP_CEIL: return map_unary(job, OP_CEIL);
    case OP_TRUNC: return map_unary(job, OP_TRUNC);
    case OP_ROUND: return map_unary(job, OP_ROUND);
    case OP_SQRT: return map_unary(job, OP_SQRT);
    case OP_EXP: return map_unary(job, OP_EXP);
    case OP_EXPM1: return map_unary(job, OP_EXPM1);
    case OP_LOG: return map_unary(job, OP_LOG);
    case OP_LOG1P: return map_unary(job, OP_LOG1P);
    case OP_SIN: return map_unary(job, OP_SIN);
    case OP_COS: return map_unary(job, OP_COS);
    case OP_TANH: return map_unary(job, OP_TANH);
    case OP_ERF: return map_unary(job, OP_ERF);
    case OP_SIGMOID: return map_unary(job, OP_SIGMOID);
    case OP_SILU: return map_unary(job, OP_SILU);
    case OP_GELU: return map_unary(job, OP_GELU);
    case OP_GELU_TANH: return map_unary(job, OP_GELU_TANH);
    case OP_ADD: return map_binary(job, OP_ADD);
    case OP_SUB: return map_binary(job, OP_SUB);
    case OP_MUL: return map_binary(job, OP_MUL);
    case OP_DIV: return map_binary(job, OP_DIV);
    case OP_POW: return map_binary(job, OP_POW);
    case OP_MIN: return map_binary(job, OP_MIN);
    case OP_MAX: return map_binary(job, OP_MAX);
    case OP_EQ: return map_binary(job, OP_EQ);
    case OP_NE: return map_binary(job, OP_NE);
    case OP_LT: return map_binary(job, OP_LT);
    case OP_LE: return map_binary(job, OP_LE);
    default: return map_where(job);
    }
}

void KERNEL(install_map)(kernel_table *table) {
    table->map = map;
}
