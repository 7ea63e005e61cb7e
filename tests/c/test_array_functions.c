/* Functions of lazy arrays: grad, scan, batch, compile and tracing, alone and over each other. */
#include "array_support.h"
#include "engine_support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BODY(name) \
    static void name(rush_context *c, void *data, const rush_array *in, rush_array *out)

enum { LIST_MAX = 12, WIDTH = 3, RAGGED = 1 << 0 };

static rush_function function_of(rush_context *c, rush_body body, size_t inputs, size_t outputs) {
    return rush_function_create(c, body, NULL, inputs, outputs);
}

static rush_array first_output(rush_function f, const rush_array *inputs, size_t input_count,
                               size_t output_count) {
    rush_array outputs[LIST_MAX];
    rush_call(f, inputs, input_count, outputs, output_count);
    return outputs[0];
}

static rush_array offsets_of(rush_context *c, int count, const double *offsets) {
    return array_from(c, RUSH_I64, SHAPE(count), offsets);
}

/* Compares the gradient for one input with central differences of the sum of the first output. */
static void check_gradient(rush_function f, const rush_array *inputs, size_t input_count,
                           size_t output_count, size_t which) {
    rush_context *c = f.context;
    const double nudge = 1e-5;
    rush_spec spec = rush_array_spec(inputs[which]);
    sample x = sample_from(RUSH_F64, spec.rank, spec.shape, array_doubles(inputs[which]));
    double *elements = sample_doubles(&x);
    double *slopes = calloc((size_t)sample_count(&x), sizeof *slopes);
    rush_array moved[LIST_MAX];
    memcpy(moved, inputs, input_count * sizeof *inputs);
    for (int64_t i = 0; i < sample_count(&x); i++) {
        for (int sign = -1; sign <= 1; sign += 2) {
            elements[i] = sample_get(&x, i) + sign * nudge;
            moved[which] = array_from(c, RUSH_F64, spec.rank, spec.shape, elements);
            rush_array y = first_output(f, moved, input_count, output_count);
            slopes[i] += sign * rush_array_item(rush_sum(y, RUSH_ALL_AXES)) / (2 * nudge);
        }
        elements[i] = sample_get(&x, i);
    }
    rush_function grad = rush_function_grad(f, which, 1);
    assert_array(first_output(grad, inputs, input_count, output_count + 1), spec.rank, spec.shape,
                 slopes, 1e-7);
    free(slopes);
    free(elements);
    sample_free(&x);
}

/* Gradients. */

BODY(fourth_power) {
    (void)c, (void)data;
    rush_array square = rush_mul(in[0], in[0]);
    out[0] = rush_mul(square, square);
}

static void grad_applies_to_any_order(void **state) {
    rush_context *c = *state;
    rush_array x = array_from(c, RUSH_F32, SHAPE(2), VALUES(0.5, 1.5));
    rush_function f = function_of(c, fourth_power, 1, 1);
    for (int order = 0; order < 5; order++)
        f = rush_function_grad(f, 0, 1);
    rush_array derivatives[6];
    assert_ok(rush_call(f, &x, 1, derivatives, 6));
    const double expected[][2] = {{0, 0},  {24, 24},    {12, 36},
                                  {3, 27}, {0.5, 13.5}, {0.0625, 5.0625}};
    for (int i = 0; i < 6; i++)
        assert_array(derivatives[i], SHAPE(2), expected[i], 1e-6);
}

/* (w, b, x) */
BODY(network) {
    (void)c, (void)data;
    rush_array hidden = rush_unary("tanh", rush_add(rush_matmul(in[2], in[0]), in[1]));
    rush_array logs = rush_unary("log_softmax", rush_concat(ARRAYS(hidden, in[2]), -1));
    out[0] = rush_mean(rush_mul(rush_slice(logs, -1, 1, 2), rush_slice(logs, -1, 2, 2)), 0);
}

static void gradients_match_finite_differences(void **state) {
    rush_context *c = *state;
    const rush_array inputs[] = {array_random(c, 1, SHAPE(2, 3)), array_random(c, 2, SHAPE(3)),
                                 array_random(c, 3, SHAPE(4, 2))};
    rush_function f = function_of(c, network, 3, 1);
    for (size_t which = 0; which < 3; which++) {
        check_gradient(f, inputs, 3, 1, which);
        check_gradient(rush_function_grad(f, 0, 1), inputs, 3, 2, which);
    }
}

BODY(product_with_outsider) {
    (void)c;
    out[0] = rush_mul(rush_mul(in[0], rush_mul(in[1], in[1])), *(rush_array *)data);
}

static void each_input_has_its_own_gradient_even_if_they_are_one_array(void **state) {
    rush_context *c = *state;
    rush_array x = rush_scalar(c, RUSH_F32, 2);
    rush_array out[4];
    rush_function f = rush_function_create(c, product_with_outsider, &x, 3, 1);
    assert_ok(rush_call(rush_function_grad(f, 0, 3), ARRAYS(x, x, x), out, 4));
    for (int i = 0; i < 4; i++)
        assert_array(out[i], SCALAR, &VALUES(8, 16, 0, 16)[i], 0);
}

/* x times the derivative of y * y * x with respect to y, at y = x. */
BODY(nested_gradient) {
    (void)data;
    rush_array x = in[0];
    rush_function f = rush_function_create(c, product_with_outsider, &x, 2, 1);
    rush_array one = rush_scalar(c, RUSH_F32, 1);
    out[0] = rush_mul(x, first_output(rush_function_grad(f, 1, 1), ARRAYS(one, x), 2));
}

static void a_body_may_differentiate_a_function_that_uses_its_arrays(void **state) {
    rush_context *c = *state;
    rush_function f = rush_function_grad(function_of(c, nested_gradient, 1, 1), 0, 1);
    assert_array(first_output(f, ARRAYS(rush_scalar(c, RUSH_F32, 3)), 2), SCALAR, VALUES(54), 0);
}

/* The step's number is its scale, its offset and its seed. */
BODY(changing_loss) {
    int turn = *(int *)data;
    rush_array noise = rush_uniform(rush_scalar(c, RUSH_I64, turn), RUSH_F64, RUSH_SHAPE(2));
    rush_array part = rush_add(rush_slice(in[0], 0, turn, 2), rush_unary("floor", noise));
    out[0] = rush_mul(rush_mul(part, part), rush_scalar(c, RUSH_F64, turn));
}

static void new_scalars_offsets_and_seeds_in_a_body_compile_nothing(void **state) {
    rush_context *c = *state;
    rush_array x = array_random(c, 4, SHAPE(2, 6));
    rush_array row = array_from(c, RUSH_F64, SHAPE(6), array_doubles(x));
    int turn = 0;
    rush_function f = rush_function_create(c, changing_loss, &turn, 1, 1);
    rush_function batched = rush_function_batch(f, (int32_t[]){0}, 1);
    for (turn = 0; turn <= 4; turn++) {
        double expected[12] = {0};
        for (int i = 0; i < 12; i++)
            if (i % 6 == turn || i % 6 == turn + 1)
                expected[i] = 2 * turn * array_doubles(x)[i];
        assert_array(first_output(rush_function_grad(f, 0, 1), &row, 1, 2), SHAPE(6), expected,
                     1e-14);
        assert_array(first_output(rush_function_grad(batched, 0, 1), &x, 1, 2), SHAPE(2, 6),
                     expected, 1e-14);
    }
    assert_int_equal(compile_count(c), 2);
}

/* Loops and batches. */

/* (h, x, w) to the next h, twice. */
BODY(cell) {
    (void)c, (void)data;
    out[0] = out[1] = rush_unary("tanh", rush_add(rush_matmul(in[0], in[2]), in[1]));
}

static rush_function recurrence(rush_context *c) {
    return rush_function_scan(function_of(c, cell, 3, 2), 1, 1);
}

static rush_function ragged_recurrence(rush_context *c) {
    return rush_function_batch(recurrence(c), (int32_t[]){RUSH_SHARED, RAGGED, RUSH_SHARED}, 3);
}

/* Checks each example's last state, and the states of all steps, against plain loops. */
static void check_recurrence(rush_array h, rush_array x, rush_array w, int count,
                             const double *offsets, rush_array last, rush_array all) {
    double lasts[LIST_MAX][WIDTH];
    double states[LIST_MAX][WIDTH];
    for (int example = 0; example < count; example++) {
        memcpy(lasts[example], array_doubles(h), sizeof lasts[0]);
        for (int t = (int)offsets[example]; t < (int)offsets[example + 1]; t++) {
            for (int j = 0; j < WIDTH; j++) {
                double sum = array_doubles(x)[t * WIDTH + j];
                for (int i = 0; i < WIDTH; i++)
                    sum += lasts[example][i] * array_doubles(w)[i * WIDTH + j];
                states[t][j] = tanh(sum);
            }
            memcpy(lasts[example], states[t], sizeof lasts[0]);
        }
    }
    assert_array(last, SHAPE(count, WIDTH), (const double *)lasts, 1e-13);
    assert_array(all, SHAPE((int64_t)offsets[count], WIDTH), (const double *)states, 1e-13);
}

static void scan_carries_and_stacks(void **state) {
    rush_context *c = *state;
    rush_array h = array_random(c, 1, SHAPE(WIDTH));
    rush_array w = array_random(c, 2, SHAPE(WIDTH, WIDTH));
    for (int length = 0; length <= 4; length += 4) {
        rush_array x = array_random(c, 3, SHAPE(length, WIDTH));
        rush_array out[2];
        assert_ok(rush_call(recurrence(c), ARRAYS(h, x, w), out, 2));
        rush_array last = rush_reshape(out[0], RUSH_SHAPE(1, WIDTH));
        check_recurrence(h, x, w, 1, VALUES(0, length), last, out[1]);
        if (length > 0)
            check_gradient(rush_function_grad(recurrence(c), 0, 1), ARRAYS(h, x, w), 3, 2);
    }
}

static void check_ragged_recurrence(rush_function f, int count, const double *offsets) {
    rush_context *c = f.context;
    rush_array h = array_random(c, 1, SHAPE(WIDTH));
    rush_array w = array_random(c, 2, SHAPE(WIDTH, WIDTH));
    rush_array x = array_random(c, 3, SHAPE((int64_t)offsets[count], WIDTH));
    rush_array out[3];
    assert_ok(rush_call(f, ARRAYS(h, x, offsets_of(c, count + 1, offsets), w), out, 3));
    check_recurrence(h, x, w, count, offsets, out[0], out[1]);
    assert_array(out[2], SHAPE(count + 1), offsets, 0);
}

static void a_batched_loop_stops_at_each_examples_own_length(void **state) {
    rush_context *c = *state;
    check_ragged_recurrence(ragged_recurrence(c), 3, VALUES(0, 2, 2, 7));
    check_ragged_recurrence(ragged_recurrence(c), 3, VALUES(0, 4, 6, 7));
    assert_int_equal(compile_count(c), 1);
}

static void one_program_serves_every_dynamic_size(void **state) {
    rush_context *c = *state;
    const rush_dynamic_axis dynamic[] = {{.input = 1}, {.input = 2}};
    rush_function f = rush_function_compile(ragged_recurrence(c), dynamic, 2);
    check_ragged_recurrence(f, 1, VALUES(0, 1));
    check_ragged_recurrence(f, 4, VALUES(0, 5, 6, 6, 9));
    check_ragged_recurrence(f, 2, VALUES(0, 0, 0));
    check_ragged_recurrence(f, 0, VALUES(0));
    assert_int_equal(compile_count(c), 1);
}

static void grad_batch_and_compile_compose(void **state) {
    rush_context *c = *state;
    rush_array h = array_random(c, 1, SHAPE(WIDTH));
    rush_array x = array_random(c, 2, SHAPE(5, WIDTH));
    rush_array w = array_random(c, 3, SHAPE(WIDTH, WIDTH));
    const rush_array inputs[] = {h, x, offsets_of(c, 4, VALUES(0, 2, 2, 5)), w};
    const rush_dynamic_axis dynamic[] = {{.input = 1}, {.input = 2}};
    rush_function f = rush_function_compile(ragged_recurrence(c), dynamic, 2);
    check_gradient(f, inputs, 4, 3, 1);
    check_gradient(f, inputs, 4, 3, 3);
    rush_function slopes = rush_function_compile(rush_function_grad(f, 3, 1), dynamic, 2);
    check_gradient(slopes, inputs, 4, 4, 0);

    /* Each example's own gradient, which is what a batch of that one alone would give. */
    const int32_t roles[] = {RUSH_SHARED, RAGGED, RUSH_SHARED};
    rush_function each = rush_function_batch(rush_function_grad(recurrence(c), 2, 1), roles, 3);
    rush_array alone = first_output(
        slopes, ARRAYS(h, rush_slice(x, 0, 2, 3), offsets_of(c, 2, VALUES(0, 3)), w), 4);
    assert_array(rush_slice(first_output(each, inputs, 4, 4), 0, 2, 1), SHAPE(1, WIDTH, WIDTH),
                 array_doubles(alone), 1e-13);
}

/* The later half of a vector, less the mean of it all. */
BODY(centered_half) {
    (void)data;
    rush_size length = rush_array_spec(in[0]).shape[0];
    rush_size half = rush_context_size(c, RUSH_SIZE_DIV, length, 2);
    rush_size start = rush_context_size(c, RUSH_SIZE_SUB, length, half);
    out[0] = rush_sub(rush_slice(in[0], 0, start, half), rush_mean(in[0], 0));
}

static void a_result_whose_size_only_a_run_tells_is_computed_at_once(void **state) {
    rush_context *c = *state;
    rush_function f = rush_function_batch(function_of(c, centered_half, 1, 1), &(int32_t){1}, 1);
    rush_array x = array_from(c, RUSH_F32, SHAPE(6), VALUES(1, 2, 3, 4, 5, 9));
    rush_array out[2];
    assert_ok(rush_call(f, ARRAYS(x, offsets_of(c, 3, VALUES(0, 3, 6))), out, 2));
    assert_array(out[0], SHAPE(2), VALUES(1, 3), 1e-6);
    assert_ok(rush_call(f, ARRAYS(x, offsets_of(c, 3, VALUES(0, 2, 6))), out, 2));
    assert_array(out[0], SHAPE(3), VALUES(0.5, -0.25, 3.75), 1e-6);
    assert_array(out[1], SHAPE(3), VALUES(0, 1, 3), 0);
    assert_int_equal(compile_count(c), 1);

    const rush_array stacks[] = {rush_reshape(x, RUSH_SHAPE(2, 3)),
                                 array_from(c, RUSH_I64, SHAPE(2, 2), VALUES(0, 3, 0, 3))};
    assert_refused(c, first_output(rush_function_scan(f, 0, 2), stacks, 2, 2), RUSH_INVALID,
                   "output 0 cannot be stacked");
}

typedef struct outsiders {
    rush_array weights;
    rush_size count;
} outsiders;

BODY(weigh_and_repeat) {
    const outsiders *outer = data;
    rush_array weighed = rush_sum(rush_mul(in[0], outer->weights), RUSH_ALL_AXES);
    out[0] = rush_mul(weighed, rush_full(c, RUSH_F64, 1, &outer->count, 1));
}

/* (x [a, b, 2], weights [2], something [n]) to [a, b, 2 * n] */
BODY(batch_twice) {
    (void)data;
    outsiders outer = {in[1], rush_array_spec(in[2]).shape[0]};
    outer.count = rush_context_size(c, RUSH_SIZE_MUL, outer.count, 2);
    rush_function f = rush_function_create(c, weigh_and_repeat, &outer, 1, 1);
    f = rush_function_batch(rush_function_batch(f, &(int32_t){0}, 1), &(int32_t){0}, 1);
    rush_call(f, in, 1, out, 1);
}

static void an_inner_body_may_use_an_outer_ones_arrays_and_sizes(void **state) {
    rush_context *c = *state;
    rush_array x = array_from(c, RUSH_F64, SHAPE(2, 1, 2), VALUES(1, 2, 3, 4));
    rush_array weights = array_from(c, RUSH_F64, SHAPE(2), VALUES(1, 10));
    const rush_dynamic_axis dynamic[] = {{.input = 0}, {.input = 2}};
    rush_function f = rush_function_compile(function_of(c, batch_twice, 3, 1), dynamic, 2);
    assert_array(first_output(f, ARRAYS(x, weights, rush_iota(c, 1)), 1), SHAPE(2, 1, 2),
                 VALUES(21, 21, 43, 43), 0);
    assert_array(first_output(f, ARRAYS(x, weights, rush_iota(c, 2)), 1), SHAPE(2, 1, 4),
                 VALUES(21, 21, 21, 21, 43, 43, 43, 43), 0);
    check_gradient(f, ARRAYS(x, weights, rush_iota(c, 3)), 1, 1);
}

/* (total, x) */
BODY(add_square) {
    (void)c, (void)data;
    out[0] = rush_add(in[0], rush_mul(in[1], in[1]));
}

static void loops_nest_and_may_hold_batches(void **state) {
    rush_context *c = *state;
    rush_array x = array_from(c, RUSH_F64, SHAPE(2, 2, 2), VALUES(1, 2, 3, 4, 5, 6, 7, 8));
    rush_array zeros = rush_full(c, RUSH_F64, RUSH_SHAPE(2), 0);
    rush_function inner = rush_function_scan(function_of(c, add_square, 2, 1), 1, 1);
    assert_array(first_output(rush_function_scan(inner, 1, 1), ARRAYS(zeros, x), 1), SHAPE(2),
                 VALUES(84, 120), 0);

    rush_function ragged = rush_function_batch(inner, (int32_t[]){0, RAGGED}, 2);
    rush_function outer = rush_function_scan(ragged, 1, 2);
    rush_array offsets = array_from(c, RUSH_I64, SHAPE(2, 3), VALUES(0, 1, 4, 0, 4, 4));
    const rush_array inputs[] = {zeros, rush_reshape(x, RUSH_SHAPE(2, 4)), offsets};
    assert_array(first_output(outer, inputs, 3, 1), SHAPE(2), VALUES(175, 29), 0);
    check_gradient(outer, inputs, 3, 1, 1);
}

/* Compiling and saving. */

typedef struct scaling {
    rush_array factor;
    int calls;
} scaling;

BODY(scale) {
    (void)c;
    scaling *s = data;
    s->calls++;
    out[0] = rush_mul(in[0], s->factor);
}

static void a_compiled_body_runs_once_for_each_type(void **state) {
    rush_context *c = *state;
    scaling s = {0};
    rush_function f = rush_function_compile(rush_function_create(c, scale, &s, 1, 1), NULL, 0);
    uint64_t mark = rush_context_mark(c);
    for (int round = 0; round < 6; round++) {
        s.factor = rush_scalar(c, RUSH_I64, 10 + round);
        rush_array x = rush_iota(c, 2 + round % 2);
        assert_ok(rush_call(f, &x, 1, &x, 1));
        assert_array(x, SHAPE(2 + round % 2), round % 2 ? VALUES(0, 11, 22) : VALUES(0, 10), 0);
        rush_context_release(c, mark, NULL, 0);
    }
    assert_int_equal(s.calls, 2);

    s.factor = rush_scalar(c, RUSH_I64, 1);
    for (int length = 1; length < 50; length++) {
        rush_array y = first_output(f, ARRAYS(rush_iota(c, length + 3)), 1);
        assert_int_equal(rush_array_spec(y).shape[0], length + 3);
    }
    assert_array(first_output(f, ARRAYS(rush_iota(c, 2)), 1), SHAPE(2), VALUES(0, 1), 0);
}

static void a_traced_function_is_saved_with_named_weights_and_dynamic_sizes(void **state) {
    (void)state;
    rush_context *c = NULL;
    assert_ok(rush_context_create(NULL, &c));
    rush_array inputs[] = {array_random(c, 1, SHAPE(2, 3)), array_random(c, 2, SHAPE(3)),
                           array_random(c, 3, SHAPE(4, 2))};
    const rush_dynamic_axis rows = {.input = 2, .axis = 0, .name = "rows", .min = 1, .max = 8};
    rush_trace_options options = {sizeof options, (const char *[]){"w", "b", "x"}, 3, 2, &rows, 1};
    rush_function f = function_of(c, network, 3, 1);
    rush_graph *g = NULL;
    rush_engine *loaded = NULL;
    assert_ok(rush_function_trace(f, inputs, 3, &options, &g));
    assert_ok(rush_graph_save(g, "network.rush", NULL));
    assert_ok(rush_engine_load("network.rush", NULL, &loaded));
    rush_graph_destroy(g);

    rush_spec first;
    assert_int_equal(rush_engine_weight_count(loaded), 2);
    assert_ok(rush_engine_weight_spec(loaded, 0, &first));
    assert_string_equal(first.name, "w");
    rush_named_tensor x = {.name = "x"};
    rush_outputs *outputs = NULL;
    inputs[2] = array_random(c, 4, SHAPE(7, 2));
    assert_ok(rush_array_read(inputs[2], &x.tensor));
    assert_ok(rush_engine_run_named(loaded, &x, 1, NULL, &outputs));
    assert_array(first_output(f, inputs, 3, 1), SHAPE(2), rush_outputs_get(outputs, 0)->data,
                 1e-14);
    assert_ok(rush_array_read(array_random(c, 5, SHAPE(9, 2)), &x.tensor));
    assert_fails(rush_engine_run_named(loaded, &x, 1, NULL, NULL), RUSH_GUARD_FAILED, "rows is 9");
    rush_outputs_destroy(outputs);
    rush_engine_destroy(loaded);
    rush_context_destroy(c);
}

/* Errors. */

static void check_call_fails(rush_function f, const rush_array *inputs, size_t input_count,
                             size_t output_count, const char *words) {
    assert_refused(f.context, first_output(f, inputs, input_count, output_count), RUSH_INVALID,
                   words);
}

static void wrong_functions_and_calls_are_refused(void **state) {
    rush_context *c = *state;
    rush_array h = array_random(c, 1, SHAPE(WIDTH));
    rush_array w = array_random(c, 2, SHAPE(WIDTH, WIDTH));
    rush_array wide = array_random(c, 3, SHAPE(2, 4, WIDTH));
    rush_function f = function_of(c, fourth_power, 1, 1);
    assert_refused(c, function_of(c, fourth_power, 1, 0), RUSH_INVALID, "needs an output");
    assert_refused(c, rush_function_grad(f, 1, 1), RUSH_INVALID, "the function's 1");
    assert_refused(c, rush_function_scan(f, 1, 0), RUSH_INVALID, "needs a sequence");
    assert_refused(c, rush_function_batch(f, &(int32_t){-2}, 1), RUSH_INVALID, "neither");
    assert_refused(c, rush_function_batch(f, &(int32_t){-1}, 1), RUSH_INVALID, "no input is");
    assert_refused(c, rush_function_compile(f, &(rush_dynamic_axis){.input = 1}, 1), RUSH_INVALID,
                   "of no input");
    assert_refused(c, rush_function_grad((rush_function){c, h.id}, 0, 1), RUSH_INVALID, "an array");

    check_call_fails(f, ARRAYS(h, h), 1, "takes 1 input, not 2");
    check_call_fails(rush_function_grad(f, 0, 1), &h, 1, 1, "gives 2 outputs, not 1");
    check_call_fails(rush_function_compile(f, NULL, 0), &h, 1, 2, "gives 1 output, not 2");
    check_call_fails(function_of(c, fourth_power, 1, 2), &h, 1, 2, "output 1 has not been set");
    check_call_fails(rush_function_grad(f, 0, 1), ARRAYS(rush_iota(c, 2)), 2, "input 0 is i64");
    check_call_fails(recurrence(c), ARRAYS(h, wide, w), 2, "f64[3] and f64[4, 3]");
    check_call_fails(rush_function_scan(function_of(c, cell, 3, 2), 1, 2), ARRAYS(h, wide, w), 2,
                     "as long as the first");
    check_call_fails(ragged_recurrence(c), ARRAYS(h, w, rush_iota(c, 2), wide), 3, "matmul");
    check_call_fails(ragged_recurrence(c), ARRAYS(h, w, h, w), 3, "i64");
    check_call_fails(rush_function_batch(f, &(int32_t){2}, 1), ARRAYS(h, h), 2, "has rank 1");
    check_call_fails(rush_function_compile(f, &(rush_dynamic_axis){.max = 2}, 1), &h, 1, 1,
                     "size 3 on axis 0, which is outside its range");
    check_call_fails(rush_function_compile(f, &(rush_dynamic_axis){.axis = 1}, 1), &h, 1, 1,
                     "no dynamic axis 1");

    rush_array y = first_output(ragged_recurrence(c), ARRAYS(h, w, rush_iota(c, 2), w), 3);
    assert_fails(rush_evaluate(c, &y, 1), RUSH_GUARD_FAILED, "offsets");
    assert_fails(rush_context_take_error(c), RUSH_GUARD_FAILED, "offsets");
    for (int depth = 0; depth < 300; depth++)
        f = rush_function_compile(f, NULL, 0);
    assert_refused(c, first_output(f, &h, 1, 1), RUSH_UNSUPPORTED, "nest");
}

BODY(peek) {
    (void)c, (void)data;
    out[0] = rush_array_item(in[0]) > 0 ? in[0] : rush_unary("neg", in[0]);
}

BODY(escape) {
    rush_context_release(c, 0, in, 1);
    out[0] = *(rush_array *)data = rush_add(in[0], in[0]);
}

static void a_bodys_arrays_have_no_values_and_do_not_outlive_it(void **state) {
    rush_context *c = *state;
    rush_array x = rush_scalar(c, RUSH_F32, 4);
    rush_array escaped = {0};
    check_call_fails(function_of(c, peek, 1, 1), &x, 1, 1, "is traced in a body");
    rush_array y = first_output(rush_function_create(c, escape, &escaped, 1, 1), &x, 1, 1);
    assert_array(rush_add(x, y), SCALAR, VALUES(12), 0);
    assert_refused(c, rush_add(x, escaped), RUSH_INVALID, "operand 1 has been released");
}

typedef struct trial {
    rush_context *context;
    int way; /* a pending call, a compiled one, or one that runs for its sizes */
} trial;

static status transform_and_call(void *context) {
    int way = ((trial *)context)->way;
    rush_context *c = ((trial *)context)->context;
    rush_array zero = rush_scalar(c, RUSH_F64, 0);
    rush_array x = array_from(c, RUSH_F64, SHAPE(3), VALUES(1, 2, 3));
    rush_array offsets = offsets_of(c, 2, VALUES(0, 3));
    rush_array y = {0};
    if (way == 0) {
        int turn = 1;
        rush_function f = rush_function_create(c, changing_loss, &turn, 1, 1);
        f = rush_function_grad(rush_function_batch(f, &(int32_t){RAGGED}, 1), 0, 1);
        y = first_output(f, ARRAYS(x, offsets), 2);
    } else if (way == 1) {
        rush_function f = rush_function_scan(function_of(c, add_square, 2, 1), 1, 1);
        f = rush_function_compile(f, &(rush_dynamic_axis){.input = 1, .name = "n"}, 1);
        y = first_output(f, ARRAYS(zero, x), 1);
    } else {
        rush_function f = function_of(c, centered_half, 1, 1);
        y = first_output(rush_function_batch(f, &(int32_t){RAGGED}, 1), ARRAYS(x, offsets), 2);
    }
    double total = rush_array_item(rush_sum(y, RUSH_ALL_AXES));
    status code = rush_context_take_error(c);
    assert_true(code == RUSH_OK ? total == VALUES(10, 14, 1)[way] : isnan(total));
    rush_context_release(c, 0, NULL, 0);
    return code;
}

static void a_context_outlives_any_failed_allocation(void **state) {
    for (trial t = {*state, 0}; t.way < 3; t.way++) {
        assert_ok(transform_and_call(&t));
        fail_each_allocation(transform_and_call, &t);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        array_test(grad_applies_to_any_order),
        array_test(gradients_match_finite_differences),
        array_test(each_input_has_its_own_gradient_even_if_they_are_one_array),
        array_test(a_body_may_differentiate_a_function_that_uses_its_arrays),
        array_test(new_scalars_offsets_and_seeds_in_a_body_compile_nothing),
        array_test(scan_carries_and_stacks),
        array_test(a_batched_loop_stops_at_each_examples_own_length),
        array_test(one_program_serves_every_dynamic_size),
        array_test(grad_batch_and_compile_compose),
        array_test(a_result_whose_size_only_a_run_tells_is_computed_at_once),
        array_test(an_inner_body_may_use_an_outer_ones_arrays_and_sizes),
        array_test(loops_nest_and_may_hold_batches),
        array_test(a_compiled_body_runs_once_for_each_type),
        SCRATCH_TEST(a_traced_function_is_saved_with_named_weights_and_dynamic_sizes),
        array_test(wrong_functions_and_calls_are_refused),
        array_test(a_bodys_arrays_have_no_values_and_do_not_outlive_it),
        array_test(a_context_outlives_any_failed_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
