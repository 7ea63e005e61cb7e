/* Checking a graph's derivatives against finite differences in doubles. */
#include "derivative_check.h"

#include "passes/grad/grad.h"

#include <math.h>
#include <string.h>

enum { VALUES_MAX = 64, SYMBOLS_IN_A_CHECK = 512 };

graph *gradient_graph(graph *g, bool *reached) {
    int input_count = g->input_count;
    assert_true(input_count + g->output_count <= VALUES_MAX);
    for (int i = 0; i < g->output_count; i++)
        graph_input(g, g->outputs[i]->type, NULL);
    value gradients[VALUES_MAX];
    assert_ok(graph_gradients(g, g->outputs, g->inputs + input_count, g->output_count, g->inputs,
                              input_count, gradients));
    assert_ok(graph_verify(g));
    int count = 0;
    for (int i = 0; i < input_count; i++) {
        if (reached)
            reached[i] = gradients[i] != NULL;
        if (gradients[i])
            gradients[count++] = gradients[i];
    }
    graph *result = NULL;
    assert_ok(graph_extract(g, g->inputs, g->input_count, gradients, count, true, &result));
    return result;
}

static sample draw_input(rng *r, const graph *g, value input, bool at_minimum) {
    int64_t symbols[SYMBOLS_IN_A_CHECK];
    assert_true(sizes_symbol_count(g->sizes) <= SYMBOLS_IN_A_CHECK);
    for (int i = 0; i < sizes_symbol_count(g->sizes); i++)
        symbols[i] = at_minimum ? sizes_symbol(g->sizes, i)->min : sizes_symbol(g->sizes, i)->hint;
    int64_t shape[RANK_MAX];
    for (int axis = 0; axis < input->type.rank; axis++)
        assert_true(size_evaluate(g->sizes, input->type.shape[axis], symbols, &shape[axis]));

    const char *name = input->name ? input->name : "";
    double low = strstr(name, "positive") ? 0.5 : -2;
    sample s = sample_random(r, RUSH_F64, input->type.rank, shape, PLACE_DENSE, low, 2);
    for (int64_t i = 0; strstr(name, "sparse") && i < sample_count(&s); i++)
        if (rng_int(r, 0, 2) == 0)
            sample_set(&s, i, 0);
    return s;
}

static double dot(const sample *a, const sample *b) {
    assert_int_equal(sample_count(a), sample_count(b));
    double sum = 0;
    for (int64_t i = 0; i < sample_count(a); i++)
        sum += sample_get(a, i) * sample_get(b, i);
    return sum;
}

/* The sum of the outputs times the seeds, which follow the inputs, after moving one input. */
static double weigh_outputs(program *p, const sample *inputs, int moved, const sample *direction,
                            double distance) {
    const graph *g = program_graph(p);
    const layout *l = &direction->tensor.layout;
    sample nearby[VALUES_MAX];
    memcpy(nearby, inputs, (size_t)g->input_count * sizeof *inputs);
    nearby[moved] = sample_zeros(RUSH_F64, l->rank, l->shape, PLACE_DENSE);
    for (int64_t i = 0; i < sample_count(direction); i++)
        sample_set(&nearby[moved], i,
                   sample_get(&inputs[moved], i) + distance * sample_get(direction, i));
    sample outputs[VALUES_MAX];
    assert_ok(run_program(p, 1, nearby, outputs));
    double sum = 0;
    for (int i = 0; i < g->output_count; i++)
        sum += dot(&outputs[i], &inputs[g->input_count + i]);
    samples_free(outputs, g->output_count);
    sample_free(&nearby[moved]);
    return sum;
}

typedef struct check {
    const char *source;
    int order;
    program *function, *gradient;
    bool reached[VALUES_MAX];
} check;

static void compare_slopes(const check *c, bool at_minimum) {
    const double nudge = 1e-6;
    const graph *g = program_graph(c->gradient);
    rng r = {(uint64_t)c->order};
    sample inputs[VALUES_MAX];
    sample gradients[VALUES_MAX];
    for (int i = 0; i < g->input_count; i++)
        inputs[i] = draw_input(&r, g, g->inputs[i], at_minimum);
    assert_ok(run_program(c->gradient, 1, inputs, gradients));
    for (int i = 0, output = 0; i < program_graph(c->function)->input_count; i++) {
        sample direction = draw_input(&r, g, g->inputs[i], at_minimum);
        for (int64_t k = 0; k < sample_count(&direction); k++)
            sample_set(&direction, k, rng_real(&r, -1, 1));
        double slope = c->reached[i] ? dot(&gradients[output++], &direction) : 0;
        double ahead = weigh_outputs(c->function, inputs, i, &direction, nudge);
        double behind = weigh_outputs(c->function, inputs, i, &direction, -nudge);
        double expected = (ahead - behind) / (2 * nudge);
        if (!(fabs(slope - expected) <= 1e-6 * (1 + fabs(expected)) + 1e-8 * fabs(ahead)))
            fail_msg("derivative %d by input %d is %.10g, not %.10g, in\n%s", c->order, i, slope,
                     expected, c->source);
        sample_free(&direction);
    }
    samples_free(gradients, g->output_count);
    samples_free(inputs, g->input_count);
}

void check_derivatives(const char *source, int order) {
    const backend *be = NULL;
    assert_ok(cpu_backend(&be));
    graph *g = parse_graph(source);
    check c = {.source = source};
    assert_ok(program_create(g, be, &c.function));
    int guard_count = sizes_guard_count(program_graph(c.function)->sizes);
    for (c.order = 1; c.order <= order; c.order++) {
        graph *next = gradient_graph(g, c.reached);
        graph_destroy(g);
        g = next;
        assert_ok(program_create(g, be, &c.gradient));
        if (sizes_guard_count(program_graph(c.gradient)->sizes) != guard_count)
            fail_msg("derivative %d adds a guard to\n%s", c.order, source);
        compare_slopes(&c, false);
        if (sizes_symbol_count(g->sizes) > 0)
            compare_slopes(&c, true);
        program_destroy(c.function);
        c.function = c.gradient;
    }
    program_destroy(c.function);
    graph_destroy(g);
}
