/* Checking a batched graph against its original, run on each example in turn. */
#include "batch_oracle.h"

#include "outline.h"
#include "passes/grad/emit.h"
#include "passes/grad/grad.h"

#include <stdlib.h>

enum { VALUES_MAX = 96, EXAMPLES_MAX = 5, TEST_SYMBOLS_MAX = 64, DRAWS_MAX = 40 };

static bool is_ragged_symbol(const sizes *s, int index) {
    char first = sizes_symbol_label(s, index)[0];
    return first == 'n' || first == 'm';
}

static batch_input describe_input(const graph *g, value input) {
    batch_input described = {.is_batched = !input->name || input->name[0] != 'w'};
    for (int axis = 0; described.is_batched && axis < input->type.rank; axis++)
        for (int i = 0; i < sizes_symbol_count(g->sizes); i++)
            if (is_ragged_symbol(g->sizes, i) &&
                size_reads_symbol(g->sizes, input->type.shape[axis], i))
                described.ragged |= 1U << axis;
    return described;
}

batch_result batch_by_names(const graph *g) {
    batch_input inputs[VALUES_MAX] = {0};
    assert_true(g->input_count <= VALUES_MAX);
    for (int i = 0; i < g->input_count; i++)
        inputs[i] = describe_input(g, g->inputs[i]);
    batch_result result;
    assert_ok(graph_batch(g, inputs, &result));
    assert_ok(graph_verify(result.graph));
    return result;
}

typedef struct example {
    sample inputs[VALUES_MAX], outputs[VALUES_MAX];
    status outcome;
} example;

/* The original and the batched graph, each with gradients after its own outputs. */
typedef struct subjects {
    const graph *original;
    const char *label;
    program *one, *all;
    const uint32_t *ragged;
    int differentiated[VALUES_MAX]; /* numbers of the original's inputs */
    int gradient_count;
    rng rng;
    int64_t symbols[TEST_SYMBOLS_MAX];
    sample shared[VALUES_MAX];
    example examples[EXAMPLES_MAX];
} subjects;

/* Each output's seed is a function of its own elements, so it does not matter how they are laid. */
static void add_gradients(graph *g, const value *inputs, int count) {
    value outputs[VALUES_MAX] = {0};
    value seeds[VALUES_MAX] = {0};
    value gradients[VALUES_MAX];
    int output_count = 0;
    for (int i = 0; i < g->output_count && count > 0; i++) {
        value y = g->outputs[i];
        if (!dtype_is_float(y->type.dtype))
            continue;
        value bounded = emit_binary(g, OP_MAX, emit_binary(g, OP_MIN, y, emit_number(g, y, 3)),
                                    emit_number(g, y, -2));
        seeds[output_count] = emit_offset(g, bounded, 0.25);
        outputs[output_count++] = y;
    }
    assert_ok(graph_gradients(g, outputs, seeds, output_count, inputs, count, gradients));
    for (int i = 0; i < count; i++)
        graph_output(g, gradients[i] ? gradients[i] : emit_zeros(g, inputs[i]->type));
    assert_ok(graph_take_error(g));
    assert_true(g->output_count <= VALUES_MAX);
}

/* A copy through the text form, which must read back. */
static graph *reprint(const graph *g) {
    text source = {0};
    assert_ok(graph_print(g, false, &source));
    graph *copy = parse_graph(text_chars(&source));
    text_free(&source);
    return copy;
}

static void compile_both(subjects *s, graph *all, bool gradients) {
    graph *one = reprint(s->original);
    graph_destroy(reprint(all));
    value own[VALUES_MAX] = {0};
    value packed[VALUES_MAX] = {0};
    for (int i = 0, place = 0; i < one->input_count; i++) {
        if (gradients && dtype_is_float(one->inputs[i]->type.dtype)) {
            own[s->gradient_count] = one->inputs[i];
            packed[s->gradient_count] = all->inputs[place];
            s->differentiated[s->gradient_count++] = i;
        }
        place += 1 + __builtin_popcount(describe_input(s->original, s->original->inputs[i]).ragged);
    }
    add_gradients(one, own, s->gradient_count);
    add_gradients(all, packed, s->gradient_count);
    bool needs_passes = false; /* channel_affine has no kernel, and the passes spell it out */
    for (int id = 0; id < one->node_count; id++)
        needs_passes = needs_passes || one->nodes[id]->is.op == OP_CHANNEL_AFFINE;
    assert_ok(
        (needs_passes ? program_create : program_create_unoptimized)(one, best_backend(), &s->one));
    assert_ok(program_create(all, best_backend(), &s->all));
    graph_destroy(one);
}

static void draw_symbols(subjects *s, bool ragged) {
    const sizes *table = s->original->sizes;
    assert_true(sizes_symbol_count(table) <= TEST_SYMBOLS_MAX);
    for (int i = 0; i < sizes_symbol_count(table); i++) {
        const symbol *range = sizes_symbol(table, i);
        int64_t most = range->max - range->min > 4 ? range->min + 4 : range->max;
        if (is_ragged_symbol(table, i) == ragged)
            s->symbols[i] = rng_int(&s->rng, range->min, most);
    }
}

static sample draw_input(subjects *s, type t) {
    int64_t shape[RANK_MAX];
    for (int axis = 0; axis < t.rank; axis++)
        assert_true(size_evaluate(s->original->sizes, t.shape[axis], s->symbols, &shape[axis]));
    sample x = sample_zeros(t.dtype, t.rank, shape, PLACE_DENSE);
    for (int64_t i = 0; i < sample_count(&x); i++) {
        if (dtype_is_float(t.dtype))
            sample_set(&x, i, (double)rng_int(&s->rng, -4, 4) / 2);
        else
            sample_set(
                &x, i,
                (double)(t.dtype == RUSH_BOOL ? rng_int(&s->rng, 0, 1) : rng_int(&s->rng, -2, 5)));
    }
    return x;
}

static void free_example(const subjects *s, example *e) {
    for (int i = 0; i < s->original->input_count; i++)
        if (e->inputs[i].block != s->shared[i].block)
            sample_free(&e->inputs[i]);
    samples_free(e->outputs, program_graph(s->one)->output_count);
}

/* Draws until an example fails or succeeds, as wanted. False if none does. */
static bool draw_example(subjects *s, example *e, bool fails) {
    const graph *g = s->original;
    for (int draw = 0; draw < (fails ? DRAWS_MAX / 8 : DRAWS_MAX); draw++) {
        draw_symbols(s, true);
        for (int i = 0; i < g->input_count; i++)
            e->inputs[i] = s->shared[i].block ? s->shared[i] : draw_input(s, g->inputs[i]->type);
        e->outcome = run_program(s->one, 1, e->inputs, e->outputs);
        if ((e->outcome != RUSH_OK) == fails)
            return true;
        free_example(s, e);
    }
    return false;
}

/* Copies one example's elements into packed values, from the element `first` on. */
static void pack_example(const sample *x, uint32_t ragged, const sample *packed, int64_t first) {
    const layout *l = &x->tensor.layout;
    int64_t strides[RANK_MAX];
    int64_t stride = 1;
    for (uint32_t outer = 0; outer < 2; outer++) {
        for (int axis = l->rank - 1; axis >= 0; axis--) {
            if ((ragged >> axis & 1) != outer)
                continue;
            strides[axis] = stride;
            stride *= l->shape[axis];
        }
    }
    for (int64_t i = 0; i < sample_count(x); i++) {
        int64_t place = first;
        int64_t rest = i;
        for (int axis = l->rank - 1; axis >= 0; rest /= l->shape[axis--])
            place += rest % l->shape[axis] * strides[axis];
        sample_set(packed, place, sample_get(x, i));
    }
}

/* Writes the values and then the offsets, and gives how many samples that is. `like` has the dtype
 * and the static sizes, even when there are no examples. */
static int pack(const sample *const *each, int count, const layout *like, uint32_t ragged,
                sample *out) {
    int64_t shape[RANK_MAX] = {0};
    int rank = 1;
    int made = 1;
    for (int axis = 0; axis < like->rank; axis++) {
        if (!(ragged >> axis & 1)) {
            shape[rank++] = like->shape[axis];
            continue;
        }
        sample *offsets = &out[made++];
        *offsets = sample_zeros(RUSH_I64, SHAPE(count + 1), PLACE_STRIDED);
        for (int e = 0; e < count; e++)
            sample_set(offsets, e + 1,
                       sample_get(offsets, e) + (double)each[e]->tensor.layout.shape[axis]);
    }
    for (int e = 0; e < count; e++) {
        int64_t rows = 1;
        for (int axis = 0; axis < like->rank; axis++)
            rows *= ragged >> axis & 1 ? each[e]->tensor.layout.shape[axis] : 1;
        shape[0] += rows;
    }
    out[0] = sample_zeros(like->dtype, rank, shape, PLACE_DENSE);
    for (int64_t e = 0, first = 0; e < count; first += sample_count(each[e++]))
        pack_example(each[e], ragged, &out[0], first);
    return made;
}

static void expect_same(const subjects *s, const sample *got, const sample *wanted, int output) {
    const layout *l = &wanted->tensor.layout;
    if (!layout_has_type(&got->tensor.layout, (type){l->dtype, l->rank, l->shape}))
        fail_msg("%s\noutput %d has the wrong type", s->label, output);
    double *expected = sample_doubles(wanted);
    double tolerance = 64 * dtype_epsilon(l->dtype);
    assert_close(got, expected, tolerance, tolerance, "%s\noutput %d", s->label, output);
    free(expected);
}

/* Compares packed values, and `with_offsets` those too. Gives how many outputs it has read. */
static int compare_packed(const subjects *s, int count, int output, uint32_t ragged,
                          const sample *got, bool with_offsets) {
    const sample *each[EXAMPLES_MAX];
    for (int e = 0; e < count; e++)
        each[e] = &s->examples[e].outputs[output];
    sample wanted[1 + RANK_MAX];
    int made = pack(each, count, &s->examples[0].outputs[output].tensor.layout, ragged, wanted);
    int read = with_offsets ? made : 1;
    for (int i = 0; i < read; i++)
        expect_same(s, &got[i], &wanted[i], output);
    samples_free(wanted, made);
    return read;
}

static void compare_sum(const subjects *s, int count, int output, const sample *got) {
    const layout *l = &s->examples[0].outputs[output].tensor.layout;
    sample sum = sample_zeros(l->dtype, l->rank, l->shape, PLACE_DENSE);
    for (int e = 0; e < count; e++)
        for (int64_t i = 0; i < sample_count(&sum); i++)
            sample_set(&sum, i,
                       sample_get(&sum, i) + sample_get(&s->examples[e].outputs[output], i));
    expect_same(s, got, &sum, output);
    sample_free(&sum);
}

static void compare_outputs(const subjects *s, int count, const sample *got) {
    const graph *g = s->original;
    for (int i = 0; i < g->output_count; i++)
        got += compare_packed(s, count, i, s->ragged[i], got, true);
    for (int i = 0; i < s->gradient_count; i++, got++) {
        batch_input input = describe_input(g, g->inputs[s->differentiated[i]]);
        if (input.is_batched)
            compare_packed(s, count, g->output_count + i, input.ragged, got, false);
        else
            compare_sum(s, count, g->output_count + i, got);
    }
}

/* Runs the first `count` examples as a batch. The first example is there even if that is 0. */
static void check_batch(subjects *s, int count, bool fails) {
    const graph *g = s->original;
    sample inputs[VALUES_MAX];
    sample outputs[VALUES_MAX];
    int input_count = 0;
    for (int i = 0; i < g->input_count; i++) {
        const sample *each[EXAMPLES_MAX];
        for (int e = 0; e < count; e++)
            each[e] = &s->examples[e].inputs[i];
        if (s->shared[i].block)
            inputs[input_count++] = (sample){.tensor = s->shared[i].tensor};
        else
            input_count += pack(each, count, &s->examples[0].inputs[i].tensor.layout,
                                describe_input(g, g->inputs[i]).ragged, &inputs[input_count]);
    }
    status outcome = run_program(s->all, 1, inputs, outputs);
    if ((outcome != RUSH_OK) != fails)
        fail_msg("%s\na batch of %d %s", s->label, count,
                 fails ? "ran, though an example fails" : status_message());
    if (!fails)
        compare_outputs(s, count, outputs);
    samples_free(outputs, program_graph(s->all)->output_count);
    samples_free(inputs, input_count);
}

static void check_round(subjects *s, batch_report *report) {
    const graph *g = s->original;
    draw_symbols(s, false);
    for (int i = 0; i < g->input_count; i++)
        if (!describe_input(g, g->inputs[i]).is_batched)
            s->shared[i] = draw_input(s, g->inputs[i]->type);
    int count = 0;
    while (count < EXAMPLES_MAX && draw_example(s, &s->examples[count], false))
        count++;
    for (int size = 0; count > 0 && size <= count; size = size == 1 && count > 1 ? count : size + 1)
        check_batch(s, size, false);
    report->examples += count;
    if (count > 2) {
        free_example(s, &s->examples[1]);
        if (draw_example(s, &s->examples[1], true)) {
            check_batch(s, count, true);
            report->refusals++;
        } else {
            s->examples[1] = s->examples[--count];
        }
    }
    for (int e = 0; e < count; e++)
        free_example(s, &s->examples[e]);
    samples_free(s->shared, g->input_count);
}

batch_report check_batched(const graph *g, uint64_t seed, bool gradients, const char *label) {
    enum { ROUNDS = 2 };
    batch_result made = batch_by_names(g);
    batch_report report = {.notes = made.note_count};
    for (int id = 0; id < made.graph->node_count; id++)
        report.binds += made.graph->nodes[id]->is.op == OP_BIND;
    subjects *s = calloc(1, sizeof *s);
    assert_non_null(s);
    s->original = g;
    s->label = label;
    s->ragged = made.ragged;
    s->rng = (rng){seed};
    compile_both(s, made.graph, gradients);
    for (int round = 0; round < ROUNDS || (report.examples == 0 && round < 8 * ROUNDS); round++)
        check_round(s, &report);
    program_destroy(s->one);
    program_destroy(s->all);
    free(s);
    graph_destroy(made.graph);
    return report;
}

batch_report check_batched_text(const char *source) {
    graph *g = parse_graph(source);
    batch_report report = check_batched(g, 1, true, source);
    graph_destroy(g);
    if (report.examples == 0)
        fail_msg("%s\nno example runs", source);
    return report;
}
