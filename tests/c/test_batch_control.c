/* Batched branches, loops and host nodes, against the original graph on each example. */
#include "batch_oracle.h"

#include <math.h>

#define TRUE_AS(label) "%" label " = constant bool[] true\n"
#define ITERATION "%t = input i64[]\n"

/* `label` says whether the sum of `x`, along its one axis, is above zero. */
#define SUM_IS_POSITIVE(label, x)                                                 \
    "%" label "_sum = sum(%" x "; 0)\n%" label "_one = reshape(%" label "_sum)\n" \
    "%" label "_zero = constant f64[] 0\n%" label " = lt(%" label "_zero, %" label "_one)\n"

static void check_all(const char *const *sources, int count) {
    for (int i = 0; i < count; i++)
        assert_int_equal(check_batched_text(sources[i]).notes, 0);
}

/* A branch on `decider`, whose results have each kind of size. */
#define BRANCHES(decider)                                                                         \
    "symbol n\nsymbol u runtime\nsymbol v runtime\n"                                              \
    "%x = input f64[n, 2]\n%c = input f64[3]\n%w = input f64[2]\n" SUM_IS_POSITIVE("p", decider)  \
    "%if = if(%p, %x, %c, %w; 2, 0, u, 3, 0, v) {\n"                                              \
    "    %a = input f64[n, 2]\n%b = input f64[3]\n%s = input f64[2]\n"                            \
    "    %scaled = mul(%a, %s)\n%bent = tanh(%b)\n%twice = concat(%a, %scaled; 0)\n"              \
    "    output %scaled, %bent, %twice, %b, %s\n"                                                 \
    "} else {\n"                                                                                  \
    "    %a = input f64[n, 2]\n%b = input f64[3]\n%s = input f64[2]\n"                            \
    "    %waved = sin(%s)\n%moved = add(%a, %waved)\n%row = reshape(%waved; 1, 2)\n"              \
    "    output %moved, %b, %row, %s, %waved\n"                                                   \
    "}\n"                                                                                         \
    "%r0 = result(%if; 0)\n%r1 = result(%if; 1)\n%r2 = result(%if; 2)\n%r3 = result(%if; 3)\n"    \
    "%r4 = result(%if; 4)\n%total = sum(%r2; 0)\noutput %r0, %r1, %r2, %r3, %r4, %total\n"

static void each_example_takes_its_own_branch_or_all_take_one(void **state) {
    (void)state;
    const char *sources[] = {BRANCHES("c"), BRANCHES("w")};
    check_all(sources, COUNT_OF(sources));
}

/* The listed size of the result is `size`, and the branches' are 2 and the count of a mask. */
#define COUNTING_BRANCH(decider, size)                                                       \
    "symbol n\nsymbol count runtime\nsymbol u runtime\n"                                     \
    "%x = input f64[n]\n%c = input f64[2]\n%w = input f64[2]\n" SUM_IS_POSITIVE("p", decider) \
    "%if = if(%p, %x, %c; 0, 0, " size ") {\n"                                               \
    "    %a = input f64[n]\n%b = input f64[2]\noutput %b\n"                                  \
    "} else {\n"                                                                             \
    "    %a = input f64[n]\n%b = input f64[2]\n%zero = constant f64[] 0\n"                   \
    "    %mask = lt(%zero, %a)\n%ones = cast(%mask; i64)\n%sum = sum(%ones; 0)\n"            \
    "    %scalar = reshape(%sum)\nbind(%scalar; count)\n%at = nonzero(%mask; count)\n"       \
    "    %kept = take(%a, %at; 0)\noutput %kept\n"                                           \
    "}\n"                                                                                    \
    "%r = result(%if; 0)\n%y = exp(%r)\noutput %y\n"

static void a_branch_may_find_a_size_which_is_bound_or_checked(void **state) {
    (void)state;
    const char *sources[] = {COUNTING_BRANCH("c", "u"), COUNTING_BRANCH("w", "u")};
    check_all(sources, COUNT_OF(sources));
    assert_true(check_batched_text(COUNTING_BRANCH("c", "2")).refusals > 0);
}

static void a_shared_branch_keeps_a_shared_size(void **state) {
    (void)state;
    graph *g = parse_graph(
        "symbol n\nsymbol u runtime\n%x = input f64[n, 3]\n%w = input f64[2]\n" SUM_IS_POSITIVE(
            "p", "w") "%if = if(%p, %x; 0, 1, u) {\n%a = input f64[n, 3]\noutput %a\n} else {\n"
                      "%a = input f64[n, 3]\n%part = slice(%a; 1, 1, 2, 1)\noutput %part\n}\n"
                      "%r = result(%if; 0)\noutput %r\n");
    batch_result made = batch_by_names(g);
    assert_int_equal(made.ragged[0], 1);
    check_batched(g, 1, true, "a shared size");
    graph_destroy(made.graph);
    graph_destroy(g);
}

/* A recurrent cell over the rows of x, which stacks its state. `again` may read %more. */
#define RECURRENCE(length, attrs, go, again)                                                    \
    "symbol n\nsymbol k\nsymbol trips runtime\n"                                                \
    "%x = input f64[" length ", 3]\n%h = input f64[1, 2]\n%context = input f64[2]\n"            \
    "%wx = input f64[3, 2]\n%wh = input f64[2, 2]\n%wb = input f64[2]\n%wk = input f64[k]\n"    \
    "%wn = input f64[2]\n%xn = input f64[n]\n"                                                  \
    TRUE_AS("yes") SUM_IS_POSITIVE("own", "context") SUM_IS_POSITIVE("common", "wn")            \
    "%loop = while(%" go ", %h, %x, %context, %wx, %wh, %wb; 1, " attrs ") {\n" ITERATION       \
    "    %s = input f64[1, 2]\n%rows = input f64[" length ", 3]\n%c = input f64[2]\n"           \
    "    %u = input f64[3, 2]\n%v = input f64[2, 2]\n%b = input f64[2]\n"                       \
    "    %at = wrap_index(%t; " length ")\n%row = take(%rows, %at; 0)\n"                        \
    "    %wide = reshape(%row; 1, 3)\n%in = matmul(%wide, %u)\n%bias = sin(%b)\n"               \
    "    %shifted = add(%in, %bias)\n%turned = permute(%v; 1, 0)\n%kept = matmul(%s, %turned)\n" \
    "    %own = tanh(%c)\n%sum = add(%shifted, %kept)\n%all = add(%sum, %own)\n"                \
    "    %next = tanh(%all)\n%flat = reshape(%next; 2)\n" SUM_IS_POSITIVE("more", "flat")       \
    TRUE_AS("yes") "output %" again ", %next, %flat, %t, %in\n}\n"                              \
    "%last = result(%loop; 0)\n%states = result(%loop; 1)\n%times = result(%loop; 2)\n"         \
    "%inputs = result(%loop; 3)\noutput %last, %states, %times, %inputs\n"

static const char counted_recurrence[] = RECURRENCE("n", "n, n", "yes", "yes");

static void a_recurrence_stops_by_its_own_length_or_condition(void **state) {
    (void)state;
    const char *sources[] = {
        counted_recurrence,
        RECURRENCE("n", "n, trips", "yes", "yes"),
        RECURRENCE("n", "n // 2, n // 2", "yes", "yes"),
        RECURRENCE("n", "n, trips", "yes", "more"),
        RECURRENCE("n", "n, trips", "own", "more"),
        RECURRENCE("n", "n, trips", "common", "yes"),
        RECURRENCE("k", "k, trips", "own", "yes"),
        RECURRENCE("k", "k, trips", "yes", "more"),
    };
    check_all(sources, COUNT_OF(sources));
}

static void a_shared_count_of_trips_keeps_every_example(void **state) {
    (void)state;
    const char *sources[] = {RECURRENCE("k", "k, k", "yes", "yes"),
                             RECURRENCE("3", "3, 3", "yes", "yes"),
                             RECURRENCE("k", "k, trips", "common", "yes")};
    check_all(sources, COUNT_OF(sources));
}

static void a_row_past_the_end_fails_only_the_example_that_reaches_it(void **state) {
    (void)state;
    assert_true(check_batched_text(RECURRENCE("n", "1, 1", "yes", "yes")).refusals > 0);
    assert_true(check_batched_text(RECURRENCE("n", "n + 2, trips", "own", "more")).refusals > 0);
}

static int count_nodes(const graph *g, opcode op) {
    int count = 0;
    for (int id = 0; id < g->node_count; id++)
        count += g->nodes[id]->is.op == op;
    return count;
}

static void only_the_product_with_the_state_stays_in_the_loop(void **state) {
    (void)state;
    graph *g = parse_graph(counted_recurrence);
    graph *made = batch_by_names(g).graph;
    assert_int_equal(count_nodes(made, OP_WHILE), 1);
    assert_int_equal(count_nodes(made, OP_MATMUL), 1);
    for (int id = 0; id < made->node_count; id++) {
        const graph *body = made->nodes[id]->is.regions[0];
        if (body) {
            assert_int_equal(count_nodes(body, OP_MATMUL), 1);
            assert_int_equal(count_nodes(body, OP_TANH), 1);
            assert_int_equal(count_nodes(body, OP_SIN) + count_nodes(body, OP_NONZERO), 0);
        }
    }
    graph_destroy(made);
    graph_destroy(g);
}

/* The carried values are a ragged one, and two that are shared until the batched one reaches them.
 * The last stays shared. The stack is ragged in two axes. */
#define RELAY(attrs)                                                                           \
    "symbol n\nsymbol m\nsymbol k\n%x = input f64[2, m]\n%xn = input f64[n]\n"                 \
    "%w = input f64[2]\n%wk = input f64[k]\n" TRUE_AS("yes")                                   \
    "%loop = while(%yes, %x, %w, %w, %w, %x; 4, " attrs ") {\n" ITERATION                      \
    "    %a = input f64[2, m]\n%b = input f64[2]\n%c = input f64[2]\n%d = input f64[2]\n"      \
    "    %whole = input f64[2, m]\n%mixed = mul(%a, %whole)\n%next = sin(%mixed)\n"            \
    "    %sum = sum(%a; 1)\n%flat = reshape(%sum; 2)\n%product = mul(%b, %d)\n%own = cos(%d)\n" \
    TRUE_AS("yes") "output %yes, %next, %flat, %product, %own, %next, %own\n}\n"               \
    "%r0 = result(%loop; 0)\n%r1 = result(%loop; 1)\n%r2 = result(%loop; 2)\n"                 \
    "%r3 = result(%loop; 3)\n%r4 = result(%loop; 4)\n%r5 = result(%loop; 5)\n"                 \
    "output %r0, %r1, %r2, %r3, %r4, %r5\n"

static void carried_values_may_be_ragged_or_become_batched_later(void **state) {
    (void)state;
    const char *sources[] = {RELAY("n, n"), RELAY("m, m"), RELAY("k, k")};
    check_all(sources, COUNT_OF(sources));
}

/* A sequence gains a row in each iteration, as in greedy decoding. */
#define DECODING(start, limit, last, again)                                                      \
    "symbol n\nsymbol m\nsymbol now runtime\nsymbol last runtime\nsymbol trips runtime\n"        \
    "symbol all runtime\n%x = input f64[n, 2]\n%xm = input f64[m]\n%w = input f64[1, 2]\n"       \
    TRUE_AS("yes") "%loop = while(%yes, %" start ", %x; 1, " limit ", trips, 0, now, " last      \
    ", 1, now, all) {\n" ITERATION "%rows = input f64[now, 2]\n%fixed = input f64[n, 2]\n"       \
    "    %sum = sum(%rows; 0)\n%context = sum(%fixed; 0)\n%both = add(%sum, %context)\n"         \
    "    %new = sin(%both)\n%next = concat(%rows, %new; 0)\n%flat = reshape(%new; 2)\n"          \
    SUM_IS_POSITIVE("more", "flat") TRUE_AS("yes") "output %" again ", %next, %rows\n}\n"        \
    "%final = result(%loop; 0)\n%history = result(%loop; 1)\noutput %final, %history\n"

static void a_carried_value_may_grow(void **state) {
    (void)state;
    const char *sources[] = {DECODING("x", "4", "last", "more"), DECODING("w", "4", "last", "more"),
                             DECODING("x", "m", "last", "yes"),  DECODING("w", "m", "m + 1", "yes"),
                             DECODING("x", "2", "last", "yes"),  DECODING("w", "2", "3", "yes")};
    check_all(sources, COUNT_OF(sources));
}

/* For each row, a branch that either skips it or runs an inner loop over all the rows. */
static void loops_and_branches_nest(void **state) {
    (void)state;
    check_batched_text(
        "symbol n\nsymbol trips runtime\n%x = input f64[n, 2]\n%w = input f64[2]\n" TRUE_AS("yes")
        "%loop = while(%yes, %w, %x; 1, n, n) {\n" ITERATION
        "%s = input f64[2]\n%rows = input f64[n, 2]\n%row = take(%rows, %t; 0)\n"
        SUM_IS_POSITIVE("p", "row")
        "%if = if(%p, %s, %rows) {\n"
        "    %a = input f64[2]\n%all = input f64[n, 2]\n" TRUE_AS("yes")
        "    %inner = while(%yes, %a, %all; 1, n, trips) {\n" ITERATION
        "        %v = input f64[2]\n%source = input f64[n, 2]\n%r = take(%source, %t; 0)\n"
        "        %sum = add(%v, %r)\n%next = sin(%sum)\n" SUM_IS_POSITIVE("more", "next")
        "        output %more, %next, %next\n"
        "    }\n"
        "    %steps = result(%inner; 1)\n%sum = sum(%steps; 0)\n%flat = reshape(%sum; 2)\n"
        "    output %flat\n"
        "} else {\n"
        "    %a = input f64[2]\n%all = input f64[n, 2]\n%bent = cos(%a)\noutput %bent\n"
        "}\n"
        "%next = result(%if; 0)\n" TRUE_AS("yes") "output %yes, %next, %next\n}\n"
        "%last = result(%loop; 0)\n%states = result(%loop; 1)\noutput %last, %states\n");
}

static void a_node_with_no_batched_form_runs_for_each_example(void **state) {
    (void)state;
    batch_report report = check_batched_text(
        "symbol n min 1\nsymbol m min 1\n%x = input f64[1, 2, n, m]\n%k = input f64[n, 2, 1, 1]\n"
        "%y = conv(%x, %k; 1, 1, 1, 1, 1, 0, 1, 0, 0)\noutput %y\n");
    assert_int_equal(report.notes, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_example_takes_its_own_branch_or_all_take_one),
        cmocka_unit_test(a_branch_may_find_a_size_which_is_bound_or_checked),
        cmocka_unit_test(a_shared_branch_keeps_a_shared_size),
        cmocka_unit_test(a_recurrence_stops_by_its_own_length_or_condition),
        cmocka_unit_test(a_shared_count_of_trips_keeps_every_example),
        cmocka_unit_test(a_row_past_the_end_fails_only_the_example_that_reaches_it),
        cmocka_unit_test(only_the_product_with_the_state_stays_in_the_loop),
        cmocka_unit_test(carried_values_may_be_ragged_or_become_batched_later),
        cmocka_unit_test(a_carried_value_may_grow),
        cmocka_unit_test(loops_and_branches_nest),
        cmocka_unit_test(a_node_with_no_batched_form_runs_for_each_example),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
