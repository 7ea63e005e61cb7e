/* Elementwise operators, fused chains, epilogues and copies, against loops in doubles. */
#include "kernel_check.h"

#include <math.h>

static double floored_rest(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && signbit(rest) != signbit(b) ? rest + b : rest;
}

static double shifted(double a, double count, int direction, dtype t) {
    if (count < 0 || count >= 8.0 * (double)dtype_size(t))
        return direction < 0 && a < 0 ? -1 : 0;
    double exact = floor(ldexp(a, direction * (int)count));
    return direction < 0 ? exact : remainder(exact, 0x1p64);
}

static double gelu_tanh_slope(double x) {
    double u = sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
    return (1 + tanh(u) + x / (cosh(u) * cosh(u)) * sqrt(2 / M_PI) * (1 + 0.134145 * x * x)) / 2;
}

static double reference(opcode op, dtype t, double a, double b, double c) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_RELU: return a < 0 ? 0 : a;
    case OP_ABS: return fabs(a);
    case OP_NOT: return t == RUSH_BOOL ? 1 - a : -1 - a;
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_TRUNC: return trunc(a);
    case OP_ROUND: return nearbyint(a);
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
    case OP_SILU: return a * (1 / (1 + exp(-a)));
    case OP_GELU: return a / 2 * (1 + erf(a / sqrt(2)));
    case OP_GELU_TANH: return a / 2 * (1 + tanh(sqrt(2 / M_PI) * (a + 0.044715 * a * a * a)));
    case OP_SILU_SLOPE: return (1 + tanh(a / 2)) / 2 + a / (2 + 2 * cosh(a));
    case OP_GELU_SLOPE: return (1 + erf(a / sqrt(2))) / 2 + a * exp(-a * a / 2) / sqrt(2 * M_PI);
    case OP_GELU_TANH_SLOPE: return gelu_tanh_slope(a);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_FLOOR_DIV: return nearbyint((a - floored_rest(a, b)) / b);
    case OP_REM: return fmod(a, b);
    case OP_MOD: return floored_rest(a, b);
    case OP_POW: return !dtype_is_float(t) && a == 0 && b < 0 ? 0 : pow(a, b);
    case OP_ATAN2: return atan2(a, b);
    case OP_COPYSIGN: return signbit(b) ? -fabs(a) : fabs(a);
    case OP_TANH_GRAD: return a * fma(-b, b, 1);
    case OP_MIN: return isnan(a) || isnan(b) ? NAN : fmin(a, b);
    case OP_MAX: return isnan(a) || isnan(b) ? NAN : fmax(a, b);
    case OP_AND: return (double)((int64_t)a & (int64_t)b);
    case OP_OR: return (double)((int64_t)a | (int64_t)b);
    case OP_XOR: return (double)((int64_t)a ^ (int64_t)b);
    case OP_SHIFT_LEFT: return shifted(a, b, 1, t);
    case OP_SHIFT_RIGHT: return shifted(a, b, -1, t);
    case OP_EQ: return a == b;
    case OP_NE: return a != b;
    case OP_LT: return a < b;
    case OP_LE: return a <= b;
    case OP_WHERE: return a != 0 ? b : c;
    default: return a;
    }
}

static bool is_elementwise(opcode op, dtype t) {
    const op_info *info = &op_table[op];
    bool has_own_test = op == OP_CAST || op == OP_LOG_GAMMA;
    return info->family == FAMILY_ELEMENTWISE && !has_own_test && (info->dtypes >> t & 1U);
}

/* The operands have one rank. Frees them. */
static void check_operator(opcode op, sample *operands) {
    int count = op_table[op].fewest_operands;
    layout space = operands[count - 1].tensor.layout;
    dtype t = space.dtype;
    for (int i = 0; i < count; i++)
        for (int axis = 0; axis < space.rank; axis++)
            if (space.shape[axis] == 1)
                space.shape[axis] = operands[i].tensor.layout.shape[axis];

    answer expected = answer_new(layout_count(&space));
    for (int64_t at = 0; at < expected.count; at++) {
        int64_t index[RANK_MAX];
        double x[3] = {0};
        unravel(&space, at, index);
        for (int i = 0; i < count; i++)
            x[i] = sample_get(&operands[i], ravel(&operands[i].tensor.layout, index));
        expected.values[at] = held_as(t, reference(op, t, x[0], x[1], x[2]));
    }
    bool rounds_often = op_has(op, OP_COSTLY) || op == OP_TANH_GRAD;
    if (rounds_often && dtype_is_float(t)) {
        bool cancels = op >= OP_GELU && op <= OP_GELU_TANH_SLOPE;
        expected.relative = (dtype_size(t) == 2 ? 1 : 4) * dtype_epsilon(t);
        expected.absolute = cancels ? dtype_epsilon(t) * (t == RUSH_F64 ? 4 : 1) : 1e-36;
    }
    check_kernel(&(operation){.op = op, .operand_count = count}, operands, expected);
    samples_free(operands, count);
}

static sample operand_for(rng *r, opcode op, int position, dtype t, int rank,
                          const int64_t *shape) {
    if (op == OP_WHERE && position == 0)
        t = RUSH_BOOL;
    if (dtype_is_float(t) && !op_has(op, OP_COMPARES))
        return sample_random(r, t, rank, shape, any_placement(r), -5, 5);
    int limit = op == OP_POW || op_has(op, OP_COMPARES) ? 5 : 100;
    sample s = sample_whole(r, t, rank, shape, any_placement(r), limit);
    for (int64_t i = 0; op_has(op, OP_MAY_FAIL) && i < sample_count(&s); i++)
        if (sample_get(&s, i) == 0)
            sample_set(&s, i, 1);
    return s;
}

static void check_shape(rng *r, opcode op, dtype t, int rank, const int64_t *shape) {
    sample operands[3];
    for (int i = 0; i < op_table[op].fewest_operands; i++)
        operands[i] = operand_for(r, op, i, t, rank, shape);
    check_operator(op, operands);
}

static void every_operator_is_right_for_every_dtype(void **state) {
    (void)state;
    rng r = {1};
    for (opcode op = 0; op < OP_COUNT; op++) {
        for (dtype t = 0; (int)t < DTYPE_COUNT; t++) {
            if (!is_elementwise(op, t))
                continue;
            check_shape(&r, op, t, SHAPE(5, 37));
            check_shape(&r, op, t, SCALAR);
        }
    }
}

static void float_operators_are_right_around_vector_widths(void **state) {
    (void)state;
    rng r = {2};
    for (opcode op = 0; op < OP_COUNT; op++)
        for (int i = 0; is_elementwise(op, RUSH_F32) && i < edge_length_count; i++)
            check_shape(&r, op, RUSH_F32, SHAPE(edge_lengths[i]));
}

static void operands_broadcast_along_any_axes(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{3, 5, 19},  {2, 70, 3},   {300, 2, 2},
                                        {2, 35, 67}, {1, 2, 1025}, {2, 0, 3}};
    static const dtype dtypes[] = {RUSH_F32, RUSH_F32, RUSH_F16, RUSH_I16, RUSH_F64};
    rng r = {3};
    for (int trial = 0; trial < 240; trial++) {
        opcode op = trial % 2 ? OP_SUB : OP_WHERE;
        dtype t = dtypes[trial % COUNT_OF(dtypes)];
        const int64_t *full = shapes[rng_int(&r, 0, COUNT_OF(shapes) - 1)];
        sample operands[3];
        for (int i = 0; i < op_table[op].fewest_operands; i++) {
            int64_t shape[3];
            for (int axis = 0; axis < 3; axis++)
                shape[axis] = rng_int(&r, 0, 2) ? full[axis] : 1;
            operands[i] = operand_for(&r, op, i, t, 3, shape);
        }
        check_operator(op, operands);
    }
}

static void copies_transpose_at_every_size(void **state) {
    (void)state;
    static const int64_t sides[] = {1, 3, 4, 9, 16, 33, 130};
    static const dtype dtypes[] = {RUSH_F32, RUSH_U8, RUSH_BF16, RUSH_I32, RUSH_I64};
    rng r = {4};
    for (int i = 0; i < COUNT_OF(sides); i++) {
        for (int j = 0; j < COUNT_OF(sides); j++) {
            for (int k = 0; k < COUNT_OF(dtypes); k++) {
                sample x =
                    sample_whole(&r, dtypes[k], SHAPE(sides[i], sides[j]), PLACE_PERMUTED, 120);
                check_operator(OP_COPY, &x);
            }
        }
    }
    static const int64_t large[][3] = {{3, 50, 101}, {5000, 1, 3}, {70, 5, 201}};
    for (int i = 0; i < COUNT_OF(large); i++) {
        for (placement place = 0; place < PLACE_COUNT; place++) {
            sample x = sample_random(&r, RUSH_F32, 3, large[i], place, -1, 1);
            check_operator(OP_COPY, &x);
        }
    }
}

static void functions_are_accurate_over_the_whole_range_of_floats(void **state) {
    (void)state;
    enum { STEPS = 24, LOWEST = -149, HIGHEST = 127 };
    rng r = {5};
    for (opcode op = OP_SQRT; op <= OP_GELU_TANH_SLOPE; op++) {
        sample x = sample_zeros(RUSH_F32, SHAPE(HIGHEST - LOWEST + 1, STEPS), PLACE_DENSE);
        for (int64_t i = 0; i < sample_count(&x); i++)
            sample_set(&x, i,
                       ldexp(rng_real(&r, 1, 1.99), LOWEST + (int)(i / STEPS)) * (i % 2 ? -1 : 1));
        check_operator(op, &x);
        x = sample_random(&r, RUSH_F32, SHAPE(4000), PLACE_DENSE, -8, 8);
        check_operator(op, &x);
        x = sample_random(&r, RUSH_F32, SHAPE(2000), PLACE_DENSE, -110, 110);
        check_operator(op, &x);
    }
}

static void nan_and_infinities_come_out_as_in_doubles(void **state) {
    (void)state;
    static const double special[] = {NAN, INFINITY, -INFINITY, 0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3};
    const int64_t count = COUNT_OF(special);
    for (opcode op = 0; op < OP_COUNT; op++) {
        for (dtype t = RUSH_F16; (int)t < DTYPE_COUNT; t++) {
            if (!is_elementwise(op, t) || op == OP_WHERE || op == OP_FLOOR_DIV)
                continue;
            sample x[2] = {sample_from(t, SHAPE(1, count), special)};
            if (op_table[op].fewest_operands == 2)
                x[1] = sample_from(t, SHAPE(count, 1), special);
            check_operator(op, x);
        }
    }
}

static void constant_powers_are_right_for_every_dtype(void **state) {
    (void)state;
    rng r = {10};
    for (dtype t = RUSH_U8; (int)t < DTYPE_COUNT; t++) {
        for (int exponent = 2; exponent <= 4; exponent++) {
            sample x[] = {operand_for(&r, OP_POW, 0, t, SHAPE(37)),
                          sample_from(t, SHAPE(1), (double[]){exponent})};
            x[1].constant = true;
            check_operator(OP_POW, x);
        }
    }
}

static void floor_division_of_floats_is_pythons(void **state) {
    (void)state;
    const double a[] = {1, -1, 1, 0, 5, -5, INFINITY};
    const double b[] = {0.1, 0.1, 0, 0, INFINITY, INFINITY, 2};
    const double quotients[] = {9, -10, INFINITY, NAN, 0, -1, NAN};
    for (dtype t = RUSH_F32; t <= RUSH_F64; t++) {
        sample x[] = {sample_from(t, SHAPE(7), a), sample_from(t, SHAPE(7), b)};
        answer expected = answer_new(7);
        for (int i = 0; i < 7; i++)
            expected.values[i] = quotients[i];
        check_kernel(&(operation){.op = OP_FLOOR_DIV, .operand_count = 2}, x, expected);
        samples_free(x, 2);
    }
}

static void log_gamma_has_the_known_values_and_poles(void **state) {
    (void)state;
    const double euler = 0.57721566490153286;
    const double apery = 1.2020569031595943;
    const double cases[][3] = {{5, 0, log(24)},
                               {-0.5, 0, log(2 * sqrt(M_PI))},
                               {-2, 0, INFINITY},
                               {1, 1, -euler},
                               {-0.25, 1, 4 + M_PI / 2 - 3 * M_LN2 - euler},
                               {0x1p40, 1, 40 * M_LN2 - 0x1p-41},
                               {0, 1, -INFINITY},
                               {-3, 1, NAN},
                               {1, 2, M_PI * M_PI / 6},
                               {-1.5, 2, M_PI * M_PI / 2 + 4 + 4.0 / 9},
                               {INFINITY, 2, 0},
                               {1, 3, -2 * apery},
                               {-0.5, 3, 16 - 14 * apery},
                               {0.5, 4, pow(M_PI, 4)},
                               {-1, 4, INFINITY},
                               {NAN, 2, NAN},
                               {1, -1, NAN}};
    for (dtype t = RUSH_F32; t <= RUSH_F64; t++) {
        for (int i = 0; i < COUNT_OF(cases); i++) {
            sample x[] = {sample_from(t, SHAPE(1), cases[i]),
                          sample_from(t, SHAPE(1), cases[i] + 1)};
            answer expected = answer_new(1);
            expected.values[0] = cases[i][2];
            expected.relative = 64 * dtype_epsilon(t);
            check_kernel(&(operation){.op = OP_LOG_GAMMA, .operand_count = 2}, x, expected);
            samples_free(x, 2);
        }
    }
}

static void casts_join_every_pair_of_dtypes(void **state) {
    (void)state;
    rng r = {6};
    for (dtype from = 0; (int)from < DTYPE_COUNT; from++) {
        for (dtype to = 0; (int)to < DTYPE_COUNT; to++) {
            sample x = dtype_is_float(from)
                           ? sample_random(&r, from, SHAPE(3, 41), any_placement(&r), -300, 300)
                           : sample_whole(&r, from, SHAPE(3, 41), any_placement(&r), 70000);
            sample_set(&x, 0, 0);
            sample_set(&x, 1, 0.25);
            if (dtype_is_float(from) && (dtype_is_float(to) || to == RUSH_BOOL))
                sample_set(&x, 2, NAN);
            answer expected = answer_new(sample_count(&x));
            for (int64_t i = 0; i < expected.count; i++)
                expected.values[i] = held_as(to, sample_get(&x, i));
            check_kernel(OPERATION(OP_CAST, 1, to), &x, expected);
            sample_free(&x);
        }
    }
}

static void wide_integers_keep_every_bit_and_wrap(void **state) {
    (void)state;
    static const struct {
        opcode op;
        int64_t a, b, result;
    } cases[] = {{OP_ADD, INT64_MAX, 2, INT64_MIN + 1},
                 {OP_MUL, INT64_MAX, 3, INT64_MAX - 2},
                 {OP_DIV, INT64_MIN, -1, INT64_MIN},
                 {OP_MOD, INT64_MIN, -1, 0},
                 {OP_FLOOR_DIV, 1 - INT64_MAX, 4, INT64_MIN / 4},
                 {OP_POW, 3, 39, 4052555153018976267},
                 {OP_MAX, INT64_MAX - 1, INT64_MAX, INT64_MAX}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        sample x[] = {sample_zeros(RUSH_I64, SCALAR, PLACE_DENSE),
                      sample_zeros(RUSH_I64, SCALAR, PLACE_DENSE)};
        *(int64_t *)sample_at(&x[0], 0) = cases[i].a;
        *(int64_t *)sample_at(&x[1], 0) = cases[i].b;
        FOR_EACH_BACKEND(be) {
            sample y;
            assert_ok(
                run_operation(be, 1, &(operation){.op = cases[i].op, .operand_count = 2}, x, &y));
            assert_int_equal(*(int64_t *)sample_at(&y, 0), cases[i].result);
            sample_free(&y);
        }
        samples_free(x, 2);
    }
}

static void an_integer_divisor_of_zero_fails_the_run(void **state) {
    (void)state;
    rng r = {7};
    sample x[] = {sample_random(&r, RUSH_I32, SHAPE(9000), PLACE_DENSE, 1, 9),
                  sample_random(&r, RUSH_I32, SHAPE(9000), PLACE_DENSE, 1, 9)};
    sample_set(&x[1], 8000, 0);
    for (opcode op = OP_DIV; op <= OP_MOD; op++)
        check_kernel_fails(&(operation){.op = op, .operand_count = 2}, x, RUSH_ARITHMETIC_ERROR,
                           "division by zero");
    samples_free(x, 2);
}

static value emit(graph *g, opcode op, value a, value b, value c) {
    const value operands[] = {a, b, c};
    return graph_emit(g, &(operation){.op = op,
                                      .operand_count = op_table[op].fewest_operands,
                                      .operands = operands});
}

enum { CHAIN_INPUTS = 4, CHAIN_NODES = 12, CHAIN_CHOICES = 6 };

static const opcode mixed_ops[CHAIN_CHOICES] = {OP_ADD, OP_SUB, OP_MUL, OP_MAX, OP_NEG, OP_WHERE};

/* Adds random, exactly rounded operators on `first` and the region's inputs from `skipped` on. */
static void grow_chain(rng *r, const opcode *ops, graph *region, value first, int skipped) {
    value pool[CHAIN_INPUTS + CHAIN_NODES + 1] = {first, graph_real(region, first->type.dtype, 3)};
    int count = 2;
    for (int i = skipped; i < region->input_count; i++)
        pool[count++] = region->inputs[i];
    value last = first;
    for (int64_t left = rng_int(r, 1, CHAIN_NODES / 2); left > 0; left--) {
        opcode op = ops[rng_int(r, 0, CHAIN_CHOICES - 1)];
        value other = pool[rng_int(r, 0, count - 1)];
        if (rng_int(r, 0, 1))
            other = pool[count++] = emit(region, OP_SUB, pool[rng_int(r, 0, 2)], other, NULL);
        if (op == OP_WHERE)
            last = emit(region, op, emit(region, OP_LT, other, pool[1], NULL), other, last);
        else
            last = emit(region, op, last, other, NULL);
        pool[count++] = last;
    }
    graph_output(region, last);
}

/* One element of a region, with each operator rounded to its dtype. The operands have rank 3. */
static double evaluate_region(const graph *region, const sample *inputs, const int64_t *index) {
    double values[CHAIN_INPUTS + 2 * CHAIN_NODES] = {0};
    for (int i = 0; i < region->input_count; i++) {
        const layout *l = &inputs[i].tensor.layout;
        if (ravel(l, index) < layout_count(l))
            values[region->inputs[i]->id] = sample_get(&inputs[i], ravel(l, index));
    }
    for (int id = 0; id < region->node_count; id++) {
        value n = region->nodes[id];
        double x[3] = {0};
        for (int i = 0; i < n->is.operand_count; i++)
            x[i] = values[n->is.operands[i]->id];
        if (n->is.op == OP_MATMUL) {
            for (int64_t k = 0; k < inputs[0].tensor.layout.shape[2]; k++)
                values[id] += sample_get(&inputs[0], ravel(&inputs[0].tensor.layout,
                                                           (int64_t[]){index[0], index[1], k})) *
                              sample_get(&inputs[1], ravel(&inputs[1].tensor.layout,
                                                           (int64_t[]){0, k, index[2]}));
        } else if (n->is.op != OP_INPUT && !value_as_real(n, &values[id])) {
            values[id] =
                held_as(n->type.dtype, reference(n->is.op, n->type.dtype, x[0], x[1], x[2]));
        }
    }
    return values[region->outputs[0]->id];
}

static void check_random_chain(rng *r, const opcode *ops, dtype t, const int64_t *full,
                               bool anchored) {
    graph *g = graph_create(NULL);
    graph *region = graph_region(g);
    sample inputs[CHAIN_INPUTS];
    value operands[CHAIN_INPUTS];
    for (int i = 0; i < CHAIN_INPUTS; i++) {
        int64_t shape[3];
        for (int axis = 0; axis < 3; axis++)
            shape[axis] = i == 0 || rng_int(r, 0, 1) ? full[axis] : 1;
        if (anchored && i == 0)
            shape[2] = 2;
        const int64_t weights[] = {1, 2, full[2]};
        inputs[i] =
            sample_whole(r, t, 3, anchored && i == 1 ? weights : shape, any_placement(r), 9);
        operands[i] = add_sample(g, &inputs[i]);
        graph_input(region, operands[i]->type, NULL);
    }
    value first = anchored ? emit(region, OP_MATMUL, region->inputs[0], region->inputs[1], NULL)
                           : region->inputs[0];
    grow_chain(r, ops, region, first, anchored ? 2 : 1);
    graph_output(g, graph_emit(g, &(operation){.op = OP_FUSED,
                                               .operand_count = CHAIN_INPUTS,
                                               .operands = operands,
                                               .regions = {region}}));
    assert_ok(graph_take_error(g));

    layout space = layout_dense(t, 3, full, NULL);
    answer expected = answer_new(layout_count(&space));
    for (int64_t at = 0; at < expected.count; at++) {
        int64_t index[3];
        unravel(&space, at, index);
        expected.values[at] = evaluate_region(region, inputs, index);
    }
    check_graph(anchored ? "an epilogue" : "a chain", g, inputs, expected);
    samples_free(inputs, CHAIN_INPUTS);
    graph_destroy(g);
}

static const int64_t chain_shapes[][3] = {{2, 3, 5},  {3, 40, 1}, {2, 33, 37}, {1, 2, 1100},
                                          {5, 1, 16}, {1, 1, 1},  {90, 3, 2}};

static void fused_chains_round_after_each_operator(void **state) {
    (void)state;
    static const dtype dtypes[] = {RUSH_F32, RUSH_F32, RUSH_BF16, RUSH_F16, RUSH_I8, RUSH_F64};
    rng r = {8};
    for (int trial = 0; trial < 168; trial++)
        check_random_chain(&r, mixed_ops, dtypes[trial % COUNT_OF(dtypes)],
                           chain_shapes[trial % COUNT_OF(chain_shapes)], false);
}

static void products_fold_into_their_readers_with_no_change(void **state) {
    (void)state;
    static const opcode ops[CHAIN_CHOICES] = {OP_MUL, OP_MUL, OP_MUL, OP_MUL, OP_ADD, OP_ADD};
    rng r = {11};
    for (int trial = 0; trial < 140; trial++)
        check_random_chain(&r, ops, RUSH_F32, chain_shapes[trial % COUNT_OF(chain_shapes)],
                           trial % 2);
}

static void epilogues_read_operands_of_any_strides(void **state) {
    (void)state;
    rng r = {9};
    for (int trial = 0; trial < 105; trial++)
        check_random_chain(&r, mixed_ops, RUSH_F32, chain_shapes[trial % COUNT_OF(chain_shapes)],
                           true);
    check_random_chain(&r, mixed_ops, RUSH_F32, (int64_t[]){3, 70, 130}, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operator_is_right_for_every_dtype),
        cmocka_unit_test(float_operators_are_right_around_vector_widths),
        cmocka_unit_test(operands_broadcast_along_any_axes),
        cmocka_unit_test(copies_transpose_at_every_size),
        cmocka_unit_test(functions_are_accurate_over_the_whole_range_of_floats),
        cmocka_unit_test(nan_and_infinities_come_out_as_in_doubles),
        cmocka_unit_test(constant_powers_are_right_for_every_dtype),
        cmocka_unit_test(floor_division_of_floats_is_pythons),
        cmocka_unit_test(log_gamma_has_the_known_values_and_poles),
        cmocka_unit_test(casts_join_every_pair_of_dtypes),
        cmocka_unit_test(wide_integers_keep_every_bit_and_wrap),
        cmocka_unit_test(an_integer_divisor_of_zero_fails_the_run),
        cmocka_unit_test(fused_chains_round_after_each_operator),
        cmocka_unit_test(products_fold_into_their_readers_with_no_change),
        cmocka_unit_test(epilogues_read_operands_of_any_strides),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
