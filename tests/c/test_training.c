/* Joints: their parts, what those save, and that running them in turn gives the whole gradient. */
#include "derivative_check.h"
#include "ir/rewrite.h"
#include "outline.h"
#include "passes/training/flow.h"
#include "passes/training/joint.h"

#include <stdlib.h>
#include <string.h>

enum { SLOTS_MAX = 48, SYMBOL_COUNT_MAX = 8 };

/* An input is named for its role: "fixed" ones need no gradient, and "spent" ones are overwritten.
 */
static status create_joint(const graph *g, joint **j) {
    input_role roles[SLOTS_MAX];
    for (int i = 0; i < g->input_count; i++)
        roles[i] = (input_role){strncmp(g->inputs[i]->name, "fixed", 5) != 0,
                                strncmp(g->inputs[i]->name, "spent", 5) == 0};
    return joint_create(g, roles, NULL, j);
}

static void append_slots(const graph *forward, slot_list list, text *out) {
    for (int i = 0; i < list.count; i++) {
        int output = list.slots[i] - forward->input_count;
        text_append(out, "%s", i > 0 ? " " : "");
        if (output < 0)
            text_append(out, "%s", forward->inputs[list.slots[i]]->name);
        else
            text_append(out, "%s", op_table[forward->outputs[output]->is.op].name);
    }
}

/* Each part as "inputs > outputs [saved]", with a value named by its operator. */
static void assert_parts(const char *source, const char *wanted) {
    graph *g = parse_graph(source);
    joint *j = NULL;
    assert_ok(create_joint(g, &j));
    text parts = {0};
    for (int i = 0; i < joint_part_count(j); i++) {
        text_append(&parts, "%s", i > 0 ? "; " : "");
        append_slots(joint_forward(j), joint_part_at(j, i)->inputs, &parts);
        text_append(&parts, " > ");
        append_slots(joint_forward(j), joint_part_at(j, i)->outputs, &parts);
        text_append(&parts, " [");
        append_slots(joint_forward(j), joint_part_at(j, i)->saved, &parts);
        text_append(&parts, "]");
    }
    assert_string_equal(text_chars(&parts), wanted);
    text_free(&parts);
    joint_destroy(j);
    graph_destroy(g);
}

static void a_part_is_what_the_same_results_depend_on(void **state) {
    (void)state;
    assert_parts("%x = input f32[4, 4]\n%a = input f32[4, 4]\n%b = input f32[4, 4]\n"
                 "%unused = input f32[4]\n"
                 "%trunk = exp(%x)\n%turned = permute(%trunk; 1, 0)\n"
                 "%first = add(%turned, %a)\n%second = sub(%turned, %b)\n%third = neg(%first)\n"
                 "output %third, %second, %first",
                 "x > exp [exp]; a exp > add []; b exp > sub []; add > neg []");
}

static void the_callers_tensors_are_saved_only_if_a_rule_reads_them(void **state) {
    (void)state;
    assert_parts("%x = input f32[512, 64]\n%w = input f32[64, 64]\n%bias = input f32[64]\n"
                 "%turned = permute(%w; 1, 0)\n%m = matmul(%x, %turned)\n%a = add(%m, %bias)\n"
                 "%y = tanh(%a)\noutput %y",
                 "x w bias > tanh [x w tanh]");
    assert_parts("%x = input f32[512, 64]\n%b = input f32[64]\n%a = add(%x, %b)\n%y = sin(%a)\n"
                 "output %y",
                 "x b > sin add [add]");
    assert_parts("%spent = input f32[8]\n%fixed = input f32[8]\n%a = mul(%spent, %fixed)\n"
                 "%b = sin(%spent)\n%y = add(%a, %b)\noutput %y",
                 "spent > add input [input fixed]");
}

static void an_activation_is_computed_again_from_what_its_own_rule_reads(void **state) {
    (void)state;
    assert_parts("%x = input f32[512, 64]\n%v = input f32[64, 64]\n%w = input f32[64, 64]\n"
                 "%m = matmul(%x, %v)\n%a = gelu(%m)\n%y = matmul(%a, %w)\noutput %y",
                 "x v w > matmul matmul [x v w matmul]");
}

static void a_value_that_a_rule_matches_bit_for_bit_is_not_computed_again(void **state) {
    (void)state;
    assert_parts("%x = input f32[512, 64]\n%a = sin(%x)\n%y = amax(%a; 1)\noutput %y",
                 "x > amax [x amax eq]");
}

/* ---- Running. */

typedef struct run {
    sample *outputs;
    int released[SLOTS_MAX];
    int release_count;
    int allocated_before_release, allocated;
} run;

static status allocate_as_asked(void *context, int output, const layout *l, void **data) {
    run *r = context;
    r->outputs[output] = sample_zeros(l->dtype, l->rank, l->shape, PLACE_DENSE);
    r->outputs[output].tensor.layout = *l;
    *data = r->outputs[output].tensor.data;
    r->allocated++;
    return RUSH_OK;
}

static void note_release(void *context, const int *inputs, int count) {
    run *r = context;
    if (r->release_count == 0)
        r->allocated_before_release = r->allocated;
    for (int i = 0; i < count; i++)
        r->released[r->release_count++] = inputs[i];
}

/* `c` comes with the symbols, and perhaps more. */
static void run_compiled(const graph *g, const sample *inputs, call c, run *r) {
    tensor tensors[SLOTS_MAX];
    for (int i = 0; i < g->input_count; i++)
        tensors[i] = inputs[i].tensor;
    program *p = NULL;
    assert_ok(program_create(g, best_backend(), &p));
    c.inputs = tensors;
    c.threads = 2;
    c.context = r;
    c.allocate = allocate_as_asked;
    assert_ok(program_run(p, &c));
    program_destroy(p);
}

static void run_plainly(const graph *g, const sample *inputs, const int64_t *symbols,
                        sample *outputs) {
    int64_t own[SYMBOL_COUNT_MAX];
    memcpy(own, symbols, sizeof own);
    run_compiled(g, inputs, (call){.symbols = own}, &(run){.outputs = outputs});
}

static void unbind(int64_t *symbols) {
    for (int i = 0; i < SYMBOL_COUNT_MAX; i++)
        symbols[i] = UNBOUND;
}

static sample draw(rng *r, const sizes *table, const type *t) {
    int64_t shape[RANK_MAX];
    for (int axis = 0; axis < t->rank; axis++)
        assert_true(size_hint(table, t->shape[axis], &shape[axis]));
    return sample_random(r, t->dtype, t->rank, shape, PLACE_DENSE, -1, 1);
}

/* Takes ownership of `term`. */
static void accumulate(sample *sum, sample *term) {
    for (int64_t i = 0; sum->block && i < sample_count(term); i++)
        sample_set(term, i, sample_get(term, i) + sample_get(sum, i));
    sample_free(sum);
    *sum = *term;
}

/* As an autograd engine would. `gradients` is by slot. */
static void run_part(const joint *j, int index, const sample *tensors, const int64_t *symbols,
                     sample *gradients) {
    const joint_part *part = joint_part_at(j, index);
    sample inputs[SLOTS_MAX];
    sample outputs[SLOTS_MAX];
    bool seeded[SLOTS_MAX];
    bool wanted[SLOTS_MAX];
    int count = 0;
    for (; count < part->saved.count; count++)
        inputs[count] = tensors[part->saved.slots[count]];
    for (int i = 0; i < part->outputs.count; i++) {
        seeded[i] = gradients[part->outputs.slots[i]].block != NULL;
        if (seeded[i])
            inputs[count++] = gradients[part->outputs.slots[i]];
    }
    for (int i = 0; i < part->inputs.count; i++)
        wanted[i] = true;
    graph *backward = NULL;
    assert_ok(joint_backward(j, index, seeded, wanted, &backward));
    run_plainly(backward, inputs, symbols, outputs);
    graph_destroy(backward);
    for (int i = 0, next = 0; i < part->inputs.count; i++)
        if (wanted[i])
            accumulate(&gradients[part->inputs.slots[i]], &outputs[next++]);
}

/* The reference is the gradient of the graph as a whole. */
static void check_parts_in_turn(const char *source) {
    graph *g = parse_graph(source);
    joint *j = NULL;
    assert_ok(create_joint(g, &j));
    int inputs = g->input_count;
    int slots = inputs + g->output_count;
    rng r = {5};
    sample given[SLOTS_MAX] = {0};
    for (int i = 0; i < slots; i++)
        given[i] =
            draw(&r, g->sizes, i < inputs ? &g->inputs[i]->type : &g->outputs[i - inputs]->type);
    int64_t symbols[SYMBOL_COUNT_MAX];
    unbind(symbols);
    bool reached[SLOTS_MAX];
    sample expected[SLOTS_MAX] = {0};
    graph *whole = gradient_graph(g, reached);
    run_plainly(whole, given, symbols, expected);

    sample tensors[SLOTS_MAX] = {0};
    sample gradients[SLOTS_MAX] = {0};
    memcpy(tensors, given, (size_t)inputs * sizeof(sample));
    memcpy(gradients + inputs, given + inputs, (size_t)(slots - inputs) * sizeof(sample));
    run_compiled(joint_forward(j), tensors, (call){.symbols = symbols},
                 &(run){.outputs = tensors + inputs});
    for (int i = joint_part_count(j) - 1; i >= 0; i--)
        run_part(j, i, tensors, symbols, gradients);
    for (int i = 0, next = 0; i < inputs; i++) {
        assert_int_equal(gradients[i].block != NULL, reached[i]);
        double *values = reached[i] ? sample_doubles(&expected[next++]) : NULL;
        if (values)
            assert_close(&gradients[i], values, 1e-10, 1e-10, "input %d of\n%s\n", i, source);
        free(values);
    }
    samples_free(tensors, SLOTS_MAX);
    samples_free(gradients, SLOTS_MAX);
    samples_free(expected, SLOTS_MAX);
    graph_destroy(whole);
    joint_destroy(j);
    graph_destroy(g);
}

static const char *const networks[] = {
    "symbol n hint 5\n%x = input f64[n, 4]\n%w = input f64[4, 4]\n%unused = input f64[2]\n"
    "%turned = permute(%w; 1, 0)\n%m = matmul(%x, %turned)\n%h = tanh(%m)\n%s = softmax(%m)\n"
    "%again = matmul(%h, %turned)\n%y = mul(%again, %s)\n%stop = detach(%y)\n%z = mul(%stop, %m)\n"
    "output %y, %h, %z, %h, %x",

    "%x = input f64[2, 3, 6, 6]\n%w = input f64[4, 3, 3, 3]\n%zero = constant f64[] 0\n"
    "%c = conv(%x, %w; 1, 1, 1, 1, 1, 1, 1, 1, 1)\n%a = max(%c, %zero)\n"
    "%p = max_pool(%a; 3, 3, 2, 2, 2, 2, 0, 0, 1, 1)\n%y = sin(%p)\n%t = sum(%c; 2, 3)\n"
    "output %y, %t",

    "symbol trips runtime\n%x = input f64[3]\n%w = input f64[3]\n"
    "%yes = constant bool[] 1\n%start = sin(%x)\n"
    "%loop = while(%yes, %start, %w; 1, 3, trips) {\n%i = input i64[]\n%a = input f64[3]\n"
    "%b = input f64[3]\n%go = constant bool[] 1\n%m = mul(%a, %b)\n%t = tanh(%m)\n"
    "output %go, %t, %m\n}\n"
    "%last = result(%loop; 0)\n%all = result(%loop; 1)\n%squares = mul(%all, %all)\n"
    "%y = sum(%squares; 0)\noutput %last, %y",

    "%x = input f64[3]\n%w = input f64[3]\n%t = sum(%x; 0)\n%s = reshape(%t)\n"
    "%zero = constant f64[] 0\n%test = lt(%s, %zero)\n%e = exp(%w)\n"
    "%choice = if(%test, %x, %e) {\n%a = input f64[3]\n%b = input f64[3]\n%c = mul(%a, %b)\n"
    "output %c, %a\n} else {\n%a = input f64[3]\n%b = input f64[3]\n%c = sin(%b)\n"
    "output %c, %b\n}\n"
    "%p = result(%choice; 0)\n%q = result(%choice; 1)\n%y = cos(%p)\n%z = mul(%q, %e)\n"
    "output %y, %z",
};

static void the_parts_in_turn_give_the_gradient_of_the_whole(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(networks); i++)
        check_parts_in_turn(networks[i]);
}

static status make_every_graph(void *g) {
    joint *j = NULL;
    TRY(create_joint(g, &j));
    status outcome = RUSH_OK;
    for (int i = 0; outcome == RUSH_OK && i < joint_part_count(j); i++) {
        bool seeded[SLOTS_MAX] = {true};
        bool wanted[SLOTS_MAX] = {true, true};
        graph *backward = NULL;
        outcome = joint_backward(j, i, seeded, wanted, &backward);
        graph_destroy(backward);
    }
    joint_destroy(j);
    return outcome;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[300, 300]\n%zero = constant f32[] 0\n%a = neg(%x)\n"
                           "%b = max(%a, %zero)\n%y = neg(%b)\n%z = sum(%b; 0)\noutput %y, %z, %y");
    fail_each_allocation(make_every_graph, g);
    graph_destroy(g);
}

static void outputs_are_written_in_place_in_the_order_asked_for(void **state) {
    (void)state;
    graph *g = parse_graph("%x = input f32[2, 3, 4] order(0, 2, 1)\n%a = exp(%x)\n%b = sum(%x; 0)\n"
                           "%c = neg(%x)\n%d = permute(%c; 2, 0, 1)\noutput %a, %b, %d");
    graph_set_deliveries(
        g, (delivery[]){{.any_order = true}, {.order = {2, 1, 0}}, {.order = {1, 0, 2}}});
    rng r = {3};
    sample x = draw(&r, g->sizes, &g->inputs[0]->type);
    x.tensor.layout = layout_dense(RUSH_F32, SHAPE(2, 3, 4), g->inputs[0]->order);
    sample y[3];
    profile steps = {0};
    run_compiled(g, &x, (call){.profile = &steps}, &(run){.outputs = y});
    assert_int_equal(steps.count, 3);
    assert_true(layout_is_dense(&y[0].tensor.layout, g->inputs[0]->order));
    for (int i = 1; i < 3; i++)
        assert_true(layout_is_dense(&y[i].tensor.layout, g->deliveries[i].order));
    for (int i = 0; i < 24; i++)
        assert_true(sample_get(&y[2], i % 4 * 6 + i / 4) == -sample_get(&x, i));
    profile_free(&steps);
    samples_free(y, 3);
    sample_free(&x);
    graph_destroy(g);
}

static void an_input_is_released_after_its_last_view_and_before_later_outputs(void **state) {
    (void)state;
    graph *g = parse_graph("%early = input f32[1024, 1024]\n%late = input f32[1024, 1024]\n"
                           "%corner = slice(%late; 0, 0, 1, 1)\n%a = sum(%late; 1)\n"
                           "%b = sum(%early; 1)\n%c = sum(%corner; 1)\noutput %a, %b, %c");
    sample x = sample_zeros(RUSH_F32, SHAPE(1024, 1024), PLACE_DENSE);
    sample_set(&x, 7, 2);
    sample y[3];
    run r = {.outputs = y};
    run_compiled(g, (sample[]){x, x}, (call){.release = note_release}, &r);
    assert_int_equal(r.release_count, 1);
    assert_int_equal(r.released[0], 0);
    assert_int_equal(r.allocated_before_release, 2);
    for (int i = 0; i < 3; i++)
        assert_true(sample_get(&y[i], 0) == 2);
    samples_free(y, 3);
    sample_free(&x);
    graph_destroy(g);
}

enum { VERTICES = 8 };

/* Bit v of `sides` is set for a vertex on the source's side. */
static int64_t cut_capacity(int64_t capacities[VERTICES][VERTICES], unsigned sides) {
    int64_t sum = 0;
    for (int from = 0; from < VERTICES; from++)
        for (int to = 0; to < VERTICES; to++)
            sum += (sides >> from & 1U) && !(sides >> to & 1U) ? capacities[from][to] : 0;
    return sum;
}

static void no_cut_is_smaller_than_the_one_found(void **state) {
    (void)state;
    rng r = {1};
    for (int trial = 0; trial < 200; trial++) {
        int64_t capacities[VERTICES][VERTICES] = {0};
        network n = {.vertex_count = VERTICES};
        for (int i = 0; i < 24; i++) {
            int from = (int)rng_int(&r, 0, VERTICES - 1);
            int to = (int)rng_int(&r, 0, VERTICES - 1);
            int64_t capacity = rng_int(&r, 0, 9);
            capacities[from][to] += capacity;
            network_add(&n, from, to, capacity);
        }
        bool source_side[VERTICES];
        assert_ok(network_cut(&n, source_side));
        network_free(&n);
        unsigned found = 0;
        for (int v = 0; v < VERTICES; v++)
            found |= (unsigned)source_side[v] << v;
        assert_true(source_side[FLOW_SOURCE] && !source_side[FLOW_SINK]);
        for (unsigned sides = 1U << FLOW_SOURCE; sides < 1U << VERTICES; sides += 4)
            assert_true(cut_capacity(capacities, found) <= cut_capacity(capacities, sides));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_part_is_what_the_same_results_depend_on),
        cmocka_unit_test(the_callers_tensors_are_saved_only_if_a_rule_reads_them),
        cmocka_unit_test(an_activation_is_computed_again_from_what_its_own_rule_reads),
        cmocka_unit_test(a_value_that_a_rule_matches_bit_for_bit_is_not_computed_again),
        cmocka_unit_test(the_parts_in_turn_give_the_gradient_of_the_whole),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(outputs_are_written_in_place_in_the_order_asked_for),
        cmocka_unit_test(an_input_is_released_after_its_last_view_and_before_later_outputs),
        cmocka_unit_test(no_cut_is_smaller_than_the_one_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
