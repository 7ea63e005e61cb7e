/* Checks a matmul or a convolution, with a chain of elementwise nodes after it. */
#include "dense_support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { CHAIN_MAX = 8 };

double sum_tolerance(dtype t, int64_t terms) {
    if (!dtype_is_float(t))
        return 0;
    double epsilon = dtype_epsilon(t == RUSH_F64 ? RUSH_F64 : RUSH_F32);
    return epsilon * (16 + (double)terms);
}

void swap_axes(sample *s, int first, int second) {
    layout *l = &s->tensor.layout;
    const layout old = *l;
    l->shape[first] = old.shape[second];
    l->shape[second] = old.shape[first];
    l->strides[first] = old.strides[second];
    l->strides[second] = old.strides[first];
}

sample sample_channels_last(rng *r, dtype t, const int64_t *shape, placement place) {
    sample s = sample_random(r, t, SHAPE(shape[0], shape[2], shape[3], shape[1]), place, -1, 1);
    swap_axes(&s, 2, 3);
    swap_axes(&s, 1, 2);
    return s;
}

/* The other operand of a letter's node, if that is a tensor. */
static sample chain_operand(rng *r, const dense_check *c, char letter) {
    const dtype t = c->left.tensor.layout.dtype;
    if (letter == 'r' && c->channel_axis != c->rank - 1)
        return sample_channels_last(r, t, c->shape, PLACE_UNALIGNED);
    if (letter == 'r')
        return sample_random(r, t, c->rank, c->shape, PLACE_UNALIGNED, -1, 1);
    if (letter != 'b' && letter != 's')
        return (sample){0};
    const int64_t shape[3] = {c->shape[c->channel_axis], 1, 1};
    return sample_random(r, t, c->rank - c->channel_axis, shape, PLACE_UNALIGNED, -1, 1);
}

static double apply_letter(char letter, double x, double other, double sum) {
    switch (letter) {
    case 's': return x * other;
    case 'z': return x < 0 ? 0 : x;
    case '6': return x > 0.6 ? 0.6 : x;
    case 't': return tanh(x);
    case 'a': return x + sum;
    default: return x + other;
    }
}

static double *expected_values(const dense_check *c, const char *chain, const sample *others) {
    const layout result = layout_dense(RUSH_F64, c->rank, c->shape, NULL);
    const int64_t count = layout_count(&result);
    double *expected = calloc((size_t)count + 1, sizeof *expected);
    assert_non_null(expected);
    for (int64_t i = 0; i < count; i++) {
        int64_t channel = i / result.strides[c->channel_axis] % c->shape[c->channel_axis];
        expected[i] = c->sums[i];
        for (int j = 0; chain[j]; j++) {
            double other =
                others[j].block ? sample_get(&others[j], chain[j] == 'r' ? i : channel) : 0;
            expected[i] = apply_letter(chain[j], expected[i], other, c->sums[i]);
        }
    }
    return expected;
}

static value emit_letter(graph *g, char letter, value x, value sum, const sample *other) {
    value operands[2] = {x, other->block ? add_sample(g, other) : sum};
    operation what = {.op = OP_ADD, .operand_count = 2, .operands = operands};
    if (letter == 's')
        what.op = OP_MUL;
    if (letter == 'z' || letter == '6') {
        what.op = letter == 'z' ? OP_MAX : OP_MIN;
        operands[1] = graph_real(g, x->type.dtype, letter == 'z' ? 0 : 0.6);
    }
    if (letter == 't') {
        what.op = OP_TANH;
        what.operand_count = 1;
    }
    return graph_emit(g, &what);
}

static void check_weights(const dense_check *c, const char *chain, const sample *others,
                          const double *expected, bool frozen) {
    sample inputs[2 + CHAIN_MAX] = {c->left, c->right};
    int input_count = frozen ? 1 : 2;
    inputs[1].constant = frozen;
    graph *g = graph_create(NULL);
    assert_non_null(g);
    value operands[2];
    operands[0] = add_sample(g, &inputs[0]);
    operands[1] = add_sample(g, &inputs[1]);
    operation what = c->what;
    what.operand_count = 2;
    what.operands = operands;
    value sum = graph_emit(g, &what);
    value x = sum;
    for (int j = 0; chain[j]; j++) {
        x = emit_letter(g, chain[j], x, sum, &others[j]);
        if (others[j].block)
            inputs[input_count++] = others[j];
    }
    graph_output(g, x);
    assert_ok(graph_take_error(g));

    FOR_BACKENDS(be, is_narrow_pair(operands[0]->type.dtype, operands[1]->type.dtype)) {
        sample actual;
        assert_ok(run_graph(be, c->threads, g, inputs, &actual));
        assert_close(&actual, expected, dtype_epsilon(actual.tensor.layout.dtype), c->tolerance,
                     "%s, chain \"%s\", %s weights, %d threads, %s", c->label, chain,
                     frozen ? "constant" : "live", c->threads, be->name);
        sample_free(&actual);
    }
    graph_destroy(g);
}

void check_dense(rng *r, const dense_check *c) {
    const char *chain = c->chain ? c->chain : "";
    assert_true(strlen(chain) <= CHAIN_MAX);
    sample others[CHAIN_MAX] = {0};
    for (int j = 0; chain[j]; j++)
        others[j] = chain_operand(r, c, chain[j]);
    double *expected = expected_values(c, chain, others);
    check_weights(c, chain, others, expected, false);
    check_weights(c, chain, others, expected, true);
    free(expected);
    samples_free(others, CHAIN_MAX);
}
