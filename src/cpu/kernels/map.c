/* Elementwise operators on tiles of floats. */
#include "cpu/element.h"
#include "cpu/kernels/install.h"
#include "cpu/kernels/vec_math.h"

typedef vec unary_fn(vec x);
typedef vec binary_fn(vec a, vec b);

ALWAYS_INLINE vec truth(vec_mask mask) {
    return vec_select(mask, vec_broadcast(1.0F), vec_zero());
}

ALWAYS_INLINE vec vec_eq(vec a, vec b) {
    return truth(vec_equal(a, b));
}

ALWAYS_INLINE vec vec_ne(vec a, vec b) {
    return 1.0F - vec_eq(a, b);
}

ALWAYS_INLINE vec vec_lt(vec a, vec b) {
    return truth(vec_less(a, b));
}

ALWAYS_INLINE vec vec_le(vec a, vec b) {
    return truth(vec_less_equal(a, b));
}

ALWAYS_INLINE vec vec_copysign(vec x, vec sign) {
    return vec_flip_sign(vec_abs(x), sign);
}

ALWAYS_INLINE vec vec_tanh_grad(vec dy, vec y) {
    return dy * ((1.0F - y) * (1.0F + y));
}

static vec vec_pow(vec base, vec exponent) {
    for (int lane = 0; lane < VEC_LANES; lane++)
        base[lane] = powf(base[lane], exponent[lane]);
    return base;
}

ALWAYS_INLINE float *row_of(const tile *t, int64_t row) {
    return (float *)t->data + row * t->stride;
}

ALWAYS_INLINE vec load_operand(const float *row, bool moves, vec fixed, int64_t at, int64_t lanes) {
    return moves ? vec_load_up_to(row + at, lanes) : fixed;
}

ALWAYS_INLINE bool map_unary(const tile_job *job, unary_fn *function) {
    int64_t columns = job->columns;
    for (int64_t row = 0; row < job->rows; row++) {
        float *out = row_of(&job->out, row);
        const float *x = row_of(&job->in[0], row);
        int64_t at = 0;
        for (; at + VEC_LANES <= columns; at += VEC_LANES)
            vec_store(out + at, function(vec_load(x + at)));
        if (at < columns)
            vec_store_partial(out + at, function(vec_load_partial(x + at, columns - at)),
                              columns - at);
    }
    return true;
}

ALWAYS_INLINE bool map_pairs(const tile_job *job, binary_fn *function, bool a_moves, bool b_moves) {
    int64_t columns = job->columns;
    for (int64_t row = 0; row < job->rows; row++) {
        float *out = row_of(&job->out, row);
        const float *a = row_of(&job->in[0], row);
        const float *b = row_of(&job->in[1], row);
        vec a_fixed = vec_broadcast(*a);
        vec b_fixed = vec_broadcast(*b);
        int64_t at = 0;
        for (; at + 2 * VEC_LANES <= columns; at += 2 * VEC_LANES) {
            UNROLL
            for (int i = 0; i < 2 * VEC_LANES; i += VEC_LANES)
                vec_store(out + at + i,
                          function(load_operand(a, a_moves, a_fixed, at + i, VEC_LANES),
                                   load_operand(b, b_moves, b_fixed, at + i, VEC_LANES)));
        }
        for (; at < columns; at += VEC_LANES) {
            int64_t left = columns - at;
            vec y = function(load_operand(a, a_moves, a_fixed, at, left),
                             load_operand(b, b_moves, b_fixed, at, left));
            vec_store_up_to(out + at, y, left);
        }
    }
    return true;
}

ALWAYS_INLINE bool map_binary(const tile_job *job, binary_fn *function) {
    if (job->in[1].step == 0)
        return map_pairs(job, function, true, false);
    return job->in[0].step == 0 ? map_pairs(job, function, false, true)
                                : map_pairs(job, function, true, true);
}

static tile tile_from(tile t, int64_t row, int64_t column) {
    t.data = row_of(&t, row) + column;
    return t;
}

/* In two passes: as one, its chain of dependent operations is too long for a processor to overlap
 * enough iterations. */
static bool map_gelu(const tile_job *job) {
    enum { HELD = 512 };
    _Alignas(vec) float held[HELD];
    int64_t width = smaller_of(job->columns, HELD);
    int64_t height = HELD / width;
    tile log_tails = {held, width, 1, RUSH_F32};
    for (int64_t row = 0; row < job->rows; row += height) {
        for (int64_t column = 0; column < job->columns; column += width) {
            tile_job part = {.rows = smaller_of(height, job->rows - row),
                             .columns = smaller_of(width, job->columns - column),
                             .out = log_tails,
                             .in = {tile_from(job->in[0], row, column), log_tails}};
            map_unary(&part, normal_log_tail);
            part.out = tile_from(job->out, row, column);
            map_pairs(&part, gelu_from_log_tail, true, true);
        }
    }
    return true;
}

ALWAYS_INLINE void select_vector(float *out, const float *const *in, const bool *moves,
                                 const vec *fixed, int64_t at, int64_t lanes) {
    vec x[TILE_INPUTS];
    UNROLL
    for (int i = 0; i < TILE_INPUTS; i++)
        x[i] = load_operand(in[i], moves[i], fixed[i], at, lanes);
    vec_store_up_to(out + at, vec_select(vec_equal(x[0], vec_zero()), x[2], x[1]), lanes);
}

static bool map_where(const tile_job *job) {
    int64_t columns = job->columns;
    const bool moves[] = {job->in[0].step != 0, job->in[1].step != 0, job->in[2].step != 0};
    for (int64_t row = 0; row < job->rows; row++) {
        float *out = row_of(&job->out, row);
        const float *const in[] = {row_of(&job->in[0], row), row_of(&job->in[1], row),
                                   row_of(&job->in[2], row)};
        const vec fixed[] = {vec_broadcast(*in[0]), vec_broadcast(*in[1]), vec_broadcast(*in[2])};
        int64_t at = 0;
        for (; at + VEC_LANES <= columns; at += VEC_LANES)
            select_vector(out, in, moves, fixed, at, VEC_LANES);
        if (at < columns)
            select_vector(out, in, moves, fixed, at, columns - at);
    }
    return true;
}

static bool map(const tile_job *job) {
    switch (job->op) {
    case OP_NEG: return map_unary(job, vec_neg);
    case OP_ABS: return map_unary(job, vec_abs);
    case OP_FLOOR: return map_unary(job, vec_floor);
    case OP_CEIL: return map_unary(job, vec_ceil);
    case OP_TRUNC: return map_unary(job, vec_trunc);
    case OP_ROUND: return map_unary(job, vec_round);
    case OP_SQRT: return map_unary(job, vec_sqrt);
    case OP_EXP: return map_unary(job, vec_exp);
    case OP_EXPM1: return map_unary(job, vec_expm1);
    case OP_LOG: return map_unary(job, vec_log);
    case OP_LOG1P: return map_unary(job, vec_log1p);
    case OP_SIN: return map_unary(job, vec_sin);
    case OP_COS: return map_unary(job, vec_cos);
    case OP_TANH: return map_unary(job, vec_tanh);
    case OP_ERF: return map_unary(job, vec_erf);
    case OP_SIGMOID: return map_unary(job, vec_sigmoid);
    case OP_SILU: return map_unary(job, vec_silu);
    case OP_GELU: return map_gelu(job);
    case OP_GELU_TANH: return map_unary(job, vec_gelu_tanh);
    case OP_SILU_SLOPE: return map_unary(job, vec_silu_slope);
    case OP_GELU_SLOPE: return map_unary(job, vec_gelu_slope);
    case OP_GELU_TANH_SLOPE: return map_unary(job, vec_gelu_tanh_slope);
    case OP_ADD: return map_binary(job, vec_add);
    case OP_SUB: return map_binary(job, vec_sub);
    case OP_MUL: return map_binary(job, vec_mul);
    case OP_MIN: return map_binary(job, vec_min);
    case OP_MAX: return map_binary(job, vec_max);
    case OP_DIV: return map_binary(job, vec_div);
    case OP_POW: return map_binary(job, vec_pow);
    case OP_COPYSIGN: return map_binary(job, vec_copysign);
    case OP_TANH_GRAD: return map_binary(job, vec_tanh_grad);
    case OP_EQ: return map_binary(job, vec_eq);
    case OP_NE: return map_binary(job, vec_ne);
    case OP_LT: return map_binary(job, vec_lt);
    case OP_LE: return map_binary(job, vec_le);
    default: return map_where(job);
    }
}

ALWAYS_INLINE bool map_triples(const tile_job *job, binary_fn *function, bool b_moves,
                               bool c_moves) {
    int64_t columns = job->columns;
    for (int64_t row = 0; row < job->rows; row++) {
        float *out = row_of(&job->out, row);
        const float *a = row_of(&job->in[0], row);
        const float *b = row_of(&job->in[1], row);
        const float *c = row_of(&job->in[2], row);
        vec b_fixed = vec_broadcast(*b);
        vec c_fixed = vec_broadcast(*c);
        int64_t at = 0;
        UNROLL_TWICE
        for (; at + VEC_LANES <= columns; at += VEC_LANES) {
            vec product = vec_load(a + at) * load_operand(b, b_moves, b_fixed, at, VEC_LANES);
            vec_store(out + at,
                      function(product, load_operand(c, c_moves, c_fixed, at, VEC_LANES)));
        }
        if (at < columns) {
            int64_t left = columns - at;
            vec product =
                vec_load_partial(a + at, left) * load_operand(b, b_moves, b_fixed, at, left);
            vec_store_partial(out + at,
                              function(product, load_operand(c, c_moves, c_fixed, at, left)), left);
        }
    }
    return true;
}

ALWAYS_INLINE bool map_after_product(const tile_job *job, binary_fn *function) {
    if (job->in[1].step == 0)
        return job->in[2].step == 0 ? map_triples(job, function, false, false)
                                    : map_triples(job, function, false, true);
    return job->in[2].step == 0 ? map_triples(job, function, true, false)
                                : map_triples(job, function, true, true);
}

static bool map_product(const tile_job *job) {
    return job->op == OP_ADD ? map_after_product(job, vec_add) : map_after_product(job, vec_mul);
}

void KERNEL(install_map)(kernel_table *table) {
    table->map = map;
    table->map_product = map_product;
}
